"""Batches with any number of axes."""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Array

from jaxbellman.numerics import float64, host, threads
from jaxbellman.numerics.arrays import AnyArray, T
from jaxbellman.numerics.devices import device_for

_CACHED_FLOATS = 1 << 19
_FLOATS_AT_ONCE = 1 << 28


def with_batch_shape(tree: T, shape: tuple[int, ...]) -> T:
    """Each array with these axes in place of its first."""
    return jax.tree.map(lambda array: array.reshape((*shape, *array.shape[1:])), tree)


def vmap_leading(
    function: Callable[..., T], ranks: tuple[int, ...], *arrays: Array, floats: int
) -> T:
    """Map over all axes but the last `ranks[i]` of each array. One member takes `floats` of room.

    What does not vary along an axis is not mapped over it, so that its work is shared.
    """
    batch, padded = _broadcastable(ranks, arrays)
    if not batch:
        return function(*arrays)
    varying = {index: array for index, array in enumerate(padded) if len(array) != 1}

    def for_one(own: dict[int, Array]) -> T:
        parts = (own[index] if index in own else array[0] for index, array in enumerate(padded))
        return vmap_leading(function, ranks, *parts, floats=floats)

    if not varying:
        return jax.tree.map(lambda array: array[None], for_one({}))
    if floats * math.prod(batch) <= _FLOATS_AT_ONCE:
        return jax.vmap(for_one)(varying)
    at_once = _FLOATS_AT_ONCE // (floats * math.prod(batch[1:]))
    return jax.lax.map(for_one, varying, batch_size=max(at_once, 1))


def outgrows_cache(batch: tuple[int, ...], floats: int) -> bool:
    return max(batch, default=1) > 1 and floats * math.prod(batch) > 4 * _CACHED_FLOATS


def in_parts(
    compute: Callable[..., AnyArray], ranks: tuple[int, ...], *arrays: AnyArray, floats: int
) -> AnyArray:
    """`compute(*arrays)` for a concrete batch as in `vmap_leading`, which outgrows the cache.

    A CPU takes a few members at a time on each core, so XLA need not map fresh memory for them.
    """
    if (device := device_for(*arrays)).platform != "cpu":
        return compute(*arrays)
    batch, padded = _broadcastable(ranks, [np.asarray(array) for array in arrays])
    axis = next(axis for axis, size in enumerate(batch) if size > 1)
    size = max(1, _CACHED_FLOATS // (floats * math.prod(batch[axis + 1 :])))

    def span(first: int) -> tuple[slice, ...]:
        start = min(first, batch[axis] - size)  # the last part overlaps, to have the same shape
        return (*[slice(None)] * axis, slice(start, start + size))

    def compute_part(first: int) -> np.ndarray:
        parts = (array[span(first)] if array.shape[axis] > 1 else array for array in padded)
        with jax.enable_x64(True), jax.default_device(device):
            return np.asarray(compute(*parts))

    def store_part(first: int) -> None:
        result[span(first)] = compute_part(first)

    opening = compute_part(0)
    result = host.empty((*batch, *opening.shape[len(batch) :]), opening.dtype)
    result[span(0)] = opening
    threads.for_each(store_part, range(size, batch[axis], size))
    return jax.device_put(result, device) if float64.enabled() else result


def _broadcastable(
    ranks: tuple[int, ...], arrays: Sequence[AnyArray]
) -> tuple[tuple[int, ...], list[AnyArray]]:
    """The batch shape, and each array with that many batch axes."""
    pairs = list(zip(arrays, ranks, strict=True))
    batch = np.broadcast_shapes(*(array.shape[: array.ndim - rank] for array, rank in pairs))
    return batch, [
        array.reshape((1,) * (len(batch) + rank - array.ndim) + array.shape)
        for array, rank in pairs
    ]
