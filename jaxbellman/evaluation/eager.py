"""Evaluate concrete input: the host feeds slabs of policies to the device from several threads.

Slab sizes are powers of two, so that new batch sizes seldom need a new compilation.
"""

import functools
import math
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbellman.evaluation import planning, tiles
from jaxbellman.evaluation.request import Batch, Context, Members
from jaxbellman.model.tables import Tables
from jaxbellman.numerics import float64, threads
from jaxbellman.numerics.arrays import AnyArray

_solve_batch, _solve_tiles = jax.jit(tiles.solve_batch), jax.jit(tiles.solve_tiles)
_TRANSPOSED_AT_ONCE = 1 << 15  # floats, which stay in the cache


def solve_eagerly(context: Context, batch: Batch) -> Members:
    """Members in NumPy, except for values that are to stay on a GPU. Call it with x64 on."""
    options, n_policies = context.options, len(batch.gammas)
    on_host = planning.hardware_of(options.device).is_host
    plan, slab, n_threads = planning.for_slabs(context, batch)
    model = _tables_on(context.model, options.device)
    if on_host:
        batch = jax.tree.map(np.asarray, batch)
    shape = (*batch.gammas.shape, model.n_states)
    values = _DeviceResult(shape, options.device) if options.keep_on_device else _HostResult(shape)
    summary = np.empty((6, *batch.gammas.shape))

    def solve_slab(first: int) -> None:
        with jax.enable_x64(True):
            part = jax.tree.map(lambda array: _cut(array, first, slab), batch)
            if on_host:
                # The copies in and out also change the layout, which saves XLA two buffers.
                solved = _solve_tiles(
                    model, plan, context.tolerance, tiles.to_tiles(part, plan.tile)
                )
            else:
                solved = _solve_batch(model, plan, context.tolerance, part)
            values.write(first, solved[0])
        summary[:, first : first + slab] = np.asarray(solved[1])[: n_policies - first].transpose(
            2, 0, 1
        )

    threads.for_each(solve_slab, range(0, n_policies, slab), n_threads)
    return Members(values.array, *summary)


def _tables_on(model: Tables, device: Any) -> Tables:
    copies = vars(model).setdefault("_copies", {})
    if device not in copies:
        copies[device] = float64.to_device(model, device)
    return copies[device]


def _cut(batch: AnyArray, first: int, size: int) -> AnyArray:
    """`size` members from `first` on, with the last one repeated where the batch runs out."""
    if len(batch) == size:
        return batch
    if isinstance(batch, jax.Array):
        return _take_from(batch, first, size)
    if first + size <= len(batch):
        return batch[first : first + size]
    return batch[np.minimum(np.arange(first, first + size), len(batch) - 1)]


@functools.partial(jax.jit, static_argnames="size")
def _take_from(batch: jax.Array, first: int, size: int) -> jax.Array:
    return jnp.take(batch, first + jnp.arange(size), axis=0, mode="clip")


class _HostResult:
    def __init__(self, shape: tuple[int, ...]) -> None:
        # JAX adopts a buffer without copying it only if it is aligned to 64 bytes.
        buffer = np.empty(math.prod(shape) + 8)
        offset = -buffer.ctypes.data % 64 // 8
        self.array = buffer[offset : offset + math.prod(shape)].reshape(shape)

    def write(self, first: int, part: jax.Array) -> None:
        slab, result = np.asarray(part), self.array[first:]
        if slab.ndim == 3:
            result[: len(slab)] = slab[: len(result)]
            return
        n_tiles, n_states, tile, n_gammas = slab.shape
        n_whole = min(n_tiles, len(result) // tile)
        whole = result[: n_whole * tile].reshape(n_whole, tile, n_gammas, n_states)
        rest = result[n_whole * tile : n_tiles * tile]
        step = max(64, _TRANSPOSED_AT_ONCE // (tile * n_gammas))
        for start in range(0, n_states, step):
            block = slab[:, start : start + step].transpose(0, 2, 3, 1)
            whole[..., start : start + step] = block[:n_whole]
            if len(rest):
                rest[..., start : start + step] = block[n_whole, : len(rest)]


class _DeviceResult:
    def __init__(self, shape: tuple[int, ...], device: Any) -> None:
        self.array = jnp.empty(shape, device=device)
        self._lock = threading.Lock()

    def write(self, first: int, part: jax.Array) -> None:
        with self._lock:
            self.array = _overwrite(self.array, first, part)


@functools.partial(jax.jit, donate_argnums=0)
def _overwrite(array: jax.Array, first: int, part: jax.Array) -> jax.Array:
    return array.at[first + jnp.arange(len(part))].set(part, mode="drop", unique_indices=True)
