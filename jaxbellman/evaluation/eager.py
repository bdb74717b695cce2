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

from jaxbellman.errors import InvalidInputError
from jaxbellman.evaluation import planning, tiles
from jaxbellman.evaluation.request import Batch, Context, Members
from jaxbellman.model.tables import Tables
from jaxbellman.numerics import float64, host, threads
from jaxbellman.numerics.arrays import AnyArray

_solve_batch, _solve_tiles = jax.jit(tiles.solve_batch), jax.jit(tiles.solve_tiles)
_SMALL_SUMMARY = 1 << 16  # members, up to which a trip to the host costs less than compiling
_TRANSPOSED_AT_ONCE = 1 << 15  # floats, which stay in the cache


def solve_eagerly(context: Context, batch: Batch) -> Members:
    """Members in NumPy, unless they are to stay on a GPU. Call it with x64 on."""
    policies = batch.policies
    if isinstance(policies, jax.Array) and len(policies.devices()) > 1:
        return _solve_shards(context, batch)
    device, n_policies = context.options.device, len(policies)
    on_host = planning.hardware_of(device).is_host
    plan, slab, n_threads = planning.for_slabs(context, batch)
    model = _tables_on(context.model, device)
    if on_host:
        batch = Batch(*(None if array is None else np.asarray(array) for array in batch))

    def solve_slab(first: int) -> tuple[jax.Array, jax.Array]:
        part = Batch(*(None if array is None else _cut(array, first, slab) for array in batch))
        if on_host:
            # The copies in and out also change the layout, which saves XLA two buffers.
            return _solve_tiles(model, plan, context.limits, tiles.to_tiles(part, plan.tile))
        return _solve_batch(model, plan, context.limits, part)

    shape = (*batch.gammas.shape, model.n_states)
    if on_host and n_policies == plan.tile and math.prod(shape) <= _TRANSPOSED_AT_ONCE:
        tile, figures = map(np.asarray, solve_slab(0))
        return Members(tile[0].transpose(1, 2, 0).copy(), *figures.transpose(2, 0, 1).copy())

    keep = context.options.keep_on_device
    values = (_DeviceResult if keep else _HostResult)(shape)
    keep &= batch.gammas.size > _SMALL_SUMMARY
    summary = (_DeviceResult if keep else _HostResult)((*batch.gammas.shape, 6))

    def store_slab(first: int) -> None:
        with jax.enable_x64(True):
            for result, part in zip((values, summary), solve_slab(first), strict=True):
                result.write(first, part)

    threads.for_each(store_slab, range(0, n_policies, slab), n_threads)
    return Members(values.array, *summary.array.transpose(2, 0, 1))


def _solve_shards(context: Context, batch: Batch) -> Members:
    """Each device solves the policies that it holds, and they all work at once."""
    policies = batch.policies
    shards = {
        shard.index[0].indices(len(policies))[:2]: shard for shard in policies.addressable_shards
    }
    if not policies.is_fully_addressable:
        raise InvalidInputError("policy is spread over several hosts: pass each host's own part")
    parts: dict[tuple[int, int], Members] = {}

    def solve_shard(span: tuple[int, int]) -> None:
        shard = shards[span]
        with jax.enable_x64(True):
            own = jax.tree.map(
                lambda array: np.asarray(array)[slice(*span)], batch._replace(policies=None)
            )
            whole_rows = shard.data.shape[1:] == policies.shape[1:]
            own = own._replace(
                policies=shard.data if whole_rows else np.asarray(policies)[slice(*span)]
            )
            parts[span] = solve_eagerly(context.with_options(device=shard.device), own)

    spans = sorted(shards)
    threads.for_each(solve_shard, spans, len(spans))
    members = [parts[span] for span in spans]
    joined = Members(
        None, *(np.concatenate(field) for field in list(zip(*members, strict=True))[1:])
    )
    if not context.options.keep_on_device:
        return joined._replace(values=np.concatenate([part.values for part in members]))
    mesh = jax.sharding.Mesh([shards[span].device for span in spans], ("policies",))
    sharding = jax.NamedSharding(mesh, jax.P("policies"))
    shape = (*batch.gammas.shape, context.model.n_states)
    return joined._replace(
        values=jax.make_array_from_single_device_arrays(
            shape, sharding, [part.values for part in members]
        )
    )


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
        self.array = host.empty(shape)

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
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.array: Any = None
        self._shape, self._lock = shape, threading.Lock()

    def write(self, first: int, part: jax.Array) -> None:
        part.block_until_ready()  # or the threads would queue more slabs than fit
        with self._lock:
            if part.shape == self._shape:
                self.array = part
                return
            if self.array is None:
                self.array = jnp.empty(self._shape, device=part.device)
            fits = first + len(part) <= len(self.array)
            self.array = _overwrite(
                self.array, first, part if fits else part[: len(self.array) - first]
            )


@functools.partial(jax.jit, donate_argnums=0)
def _overwrite(array: jax.Array, first: int, part: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(array, part, first, axis=0)
