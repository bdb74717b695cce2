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
from jaxbellman.evaluation.tiles import evaluate_batch
from jaxbellman.model.mdp import MDP
from jaxbellman.numerics import float64, memory, threads
from jaxbellman.numerics.arrays import AnyArray

_compiled = jax.jit(evaluate_batch)


def evaluate_eagerly(
    mdp: MDP, policies: AnyArray, numbers: np.ndarray, starts: AnyArray | None, method: str
) -> tuple[Members, str]:
    """Members whose summary is in NumPy. So are the values, unless they are to stay on a GPU."""
    n_policies, n_gammas = len(policies), len(numbers) - 3
    device = planning.device_for(policies)
    on_device = device.platform != "cpu" and float64.enabled()
    shape = (n_policies, n_gammas, mdp.n_states)
    memory.require(
        8 * n_policies * n_gammas * (mdp.n_states + 10),
        f"The result for {n_policies:,} policies, {n_gammas:,} gammas and {mdp.n_states:,} states",
        "Evaluate the policies in parts, or use `jaxbellman sweep`, which stores results as it goes.",
        device if on_device else None,
    )
    if device.platform == "cpu":
        policies, starts = np.asarray(policies), None if starts is None else np.asarray(starts)
    schedule = planning.for_slabs(mdp, device, n_policies, n_gammas, policies.ndim == 2, method)
    model, plan, slab = planning.tables_on(mdp, device), schedule.plan, schedule.slab

    def evaluate_slab(first: int) -> Members:
        with jax.enable_x64(True):
            warm = None if starts is None else _cut(starts, first, slab)
            return _compiled(model, plan, _cut(policies, first, slab), numbers, warm)

    if n_policies == slab:
        values, summary = evaluate_slab(0)
        values = values if float64.enabled() else np.array(values)
        return Members(values, np.asarray(summary)), plan.method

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
        self.array[first : first + len(part)] = np.asarray(part)[: len(self.array) - first]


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
