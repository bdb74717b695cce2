"""Large NumPy arrays, made block by block: on every core, and with temporaries that stay cached."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxbellman.numerics import threads

_BLOCK = 1 << 18  # entries
_FEW = 1 << 14
_ALIGNMENT = 64


def empty(shape: tuple[int, ...], dtype: Any = np.float64) -> np.ndarray:
    """Aligned, so that JAX on a CPU takes it over without a copy."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    if n_bytes < _FEW:
        return np.empty(shape, dtype)
    buffer = np.empty(n_bytes + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % _ALIGNMENT)


def for_blocks(work: Callable[[slice], None], n_rows: int, n_entries: int) -> None:
    """Call `work` on slices that cover the rows, which hold `n_entries` in all."""
    step = max(1, _BLOCK * n_rows // max(n_entries, 1))
    threads.for_each(work, [slice(first, first + step) for first in range(0, n_rows, step)])


def map_rows(function: Callable[..., Any], *arrays: np.ndarray) -> Any:
    """`function(*arrays)`, where each row of its array, or tuple of them, needs that row alone."""
    if max(array.size for array in arrays) < _FEW:
        return function(*arrays)

    def of_rows(rows: slice) -> tuple[np.ndarray, ...]:
        parts = function(*(array[rows] for array in arrays))
        return parts if isinstance(parts, tuple) else (parts,)

    def fill(rows: slice) -> None:
        for whole, part in zip(wholes, of_rows(rows), strict=True):
            whole[rows] = part

    n_rows = len(arrays[0])
    wholes = tuple(empty((n_rows, *part.shape[1:]), part.dtype) for part in of_rows(slice(0)))
    for_blocks(fill, n_rows, max(array.size for array in (*arrays, *wholes)))
    return wholes[0] if len(wholes) == 1 else wholes


def copy(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    if array.size < _FEW:
        return np.array(array, dtype, order="C")
    return map_rows(lambda rows: rows.astype(dtype or array.dtype, copy=False), array)


def stack(*arrays: np.ndarray) -> np.ndarray:
    return np.stack(arrays, out=empty((len(arrays), *arrays[0].shape), np.result_type(*arrays)))


def occurs(indices: np.ndarray, size: int) -> np.ndarray:
    mask = np.zeros(size, bool)
    mask[indices] = True
    return mask
