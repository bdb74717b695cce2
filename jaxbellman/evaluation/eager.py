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

from jaxbellman.evaluation import planning
from jaxbellman.evaluation.result import Members
from jaxbellman.evaluation.tiles import evaluate_batch, evaluate_tiles, to_tiles
from jaxbellman.model.mdp import MDP
from jaxbellman.numerics import float64, memory, threads
from jaxbellman.numerics.arrays import AnyArray

_evaluate_batch, _evaluate_tiles = jax.jit(evaluate_batch), jax.jit(evaluate_tiles)
_TRANSPOSED_AT_ONCE = 1 << 15  # floats, which stay in the cache


def evaluate_eagerly(
    mdp: MDP, policies: AnyArray, numbers: np.ndarray, starts: AnyArray | None, method: str
) -> tuple[Members, str]:
    """Members whose summary is in NumPy. So are the values, unless they are to stay on a GPU."""
    n_policies, n_gammas = len(policies), len(numbers) - 3
    device = planning.device_for(policies)
    on_host = planning.hardware_of(device).is_host
    on_device = not on_host and float64.enabled()
    shape = (n_policies, n_gammas, mdp.n_states)
    memory.require(
        8 * n_policies * n_gammas * (mdp.n_states + 10),
        f"The result for {n_policies:,} policies, {n_gammas:,} gammas and {mdp.n_states:,} states",
        "Evaluate the policies in parts, or use `jaxbellman sweep`, which stores results as it goes.",
        device if on_device else None,
    )
    if on_host:
        policies, starts = np.asarray(policies), None if starts is None else np.asarray(starts)
    schedule = planning.for_slabs(mdp, device, n_policies, n_gammas, policies.ndim == 2, method)
    model, plan, slab = planning.tables_on(mdp, device), schedule.plan, schedule.slab

    # On the CPU, the copies in and out also change the layout, which saves XLA two buffers.
    compiled = _evaluate_tiles if on_host else _evaluate_batch

    def cut(batch: AnyArray, first: int) -> AnyArray:
        part = _cut(batch, first, slab)
        return to_tiles(part, plan.tile) if on_host else part

    def evaluate_slab(first: int) -> Members:
        with jax.enable_x64(True):
            warm = None if starts is None else cut(starts, first)
            return compiled(model, plan, cut(policies, first), numbers, warm)

    values = _DeviceResult(shape, device) if on_device else _HostResult(shape)
    summary = np.empty((n_policies, n_gammas, 5))

    def store_slab(first: int) -> None:
        part = evaluate_slab(first)
        values.write(first, part.values)
        summary[first : first + slab] = np.asarray(part.summary)[: n_policies - first]

    threads.for_each(store_slab, range(0, n_policies, slab), schedule.n_threads)
    return Members(values.array, summary), plan.method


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
        with self._lock, jax.enable_x64(True):
            self.array = _overwrite(self.array, first, part)


@functools.partial(jax.jit, donate_argnums=0)
def _overwrite(array: jax.Array, first: int, part: jax.Array) -> jax.Array:
    return array.at[first + jnp.arange(len(part))].set(part, mode="drop", unique_indices=True)
