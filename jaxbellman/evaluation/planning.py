"""Plans for a device, made once for each model and each power of two of the batch size."""

import math
from typing import Any, NamedTuple

import psutil

from jaxbellman.evaluation.request import Batch, Context
from jaxbellman.model.chains import ChainForm
from jaxbellman.numerics import float64, memory, threads
from jaxbellman.numerics.arrays import power_of_two_above, power_of_two_below
from jaxbellman.solvers import candidates
from jaxbellman.solvers.choice import Plan, make_plan
from jaxbellman.solvers.hardware import hardware_of
from jaxbellman.solvers.job import Job, Shape
from jaxbellman.solvers.sweeps import Sweeps

_HOST_MEMORY = 1 << 31  # for all tiles in flight: more gains no speed
_SLAB_TIME = 4e6  # nanoseconds: long enough to hide the dispatch, short enough to stay in cache
# Past this, every call maps its working memory afresh, so tiles should share a call.
_REUSED_BYTES, _SLAB_BYTES = 1 << 24, 3 << 26
_WORTH_A_THREAD = 3e5
_GPU_THREADS = 6  # so that copies to and from the device overlap its work


class Slabs(NamedTuple):
    plan: Plan
    slab: int  # policies in one compiled call
    n_threads: int


def for_tiles(context: Context, batch: Batch) -> Plan:
    return _plan(context, batch.shape(context.options))


def for_slabs(context: Context, batch: Batch) -> Slabs:
    shape, options = batch.shape(context.options), context.options
    shape = shape._replace(n_policies=power_of_two_above(shape.n_policies))
    memo, key = context.structure.memo, (options.device, options.method, shape)
    if key not in memo:
        memo[key] = _plan_slabs(context, shape)
    return memo[key]


def expects_sweeps(context: Context, batch: Batch) -> bool:
    """Whether sweeps are likely to do the work, as far as the model's graph tells."""
    first, *later = for_tiles(context, batch).solvers
    if not isinstance(first, Sweeps) or not later or isinstance(later[-1], Sweeps):
        return isinstance(first, Sweeps)
    return math.isfinite(_job(context, batch.shape(context.options)).sweeps_to_mix)


def tile_for_products(context: Context, batch: Batch) -> int:
    """For work that is a few products with P_pi rather than a solve."""
    job = _job(context, batch.shape(context.options))
    least = (
        4 * job.hardware.lanes
        if context.structure.mixed_form().work.multiplied
        else job.hardware.lanes
    )
    return job.tile(job.n_values * context.structure.n_actions, -(-least // job.n_gammas))


def for_derivatives(context: Context, batch: Batch) -> tuple[ChainForm | None, int]:
    """The form and the tile for a backup that is differentiated. With no form it goes through q."""
    structure, job = context.structure, _job(context, batch.shape(context.options))
    if context.options.transposed:
        return structure.flow_form(), tile_for_products(context, batch)
    if job.hardware.is_host and (strips := structure.strip_form(job.n_policies, job.n_gammas)):
        return strips, job.tile(job.n_values, 4 * job.hardware.lanes)
    return None, tile_for_products(context, batch)


def for_series(context: Context, batch: Batch) -> tuple[ChainForm, int]:
    """The form and the tile for many products in a row."""
    job = _job(context, batch.shape(context.options))
    sweeps = candidates.sweeps(job)
    return sweeps.build().form, job.tile(sweeps.floats, sweeps.least_tile)


def _job(context: Context, shape: Shape) -> Job:
    device = context.options.device
    return Job(context.structure, hardware_of(device), shape, _working_memory(device))


def _plan(context: Context, shape: Shape) -> Plan:
    return make_plan(_job(context, shape), context.options.method)


def _plan_slabs(context: Context, shape: Shape) -> Slabs:
    device, plan = context.options.device, _plan(context, shape)
    slab, n_threads = plan.tile, _GPU_THREADS
    if hardware_of(device).is_host:
        whole_time = plan.tile_time * shape.n_policies / plan.tile
        n_threads = max(1, min(threads.n_cores(), int(whole_time / _WORTH_A_THREAD)))
        share = power_of_two_below(shape.n_policies / n_threads)
        if share < plan.tile:
            plan = _plan(context, shape._replace(n_policies=share))
        n_tiles = _SLAB_TIME / plan.tile_time
        if plan.tile_bytes >= _REUSED_BYTES:
            floats = context.structure.n_states * (shape.n_gammas + context.structure.n_actions)
            n_tiles = max(n_tiles, _SLAB_BYTES / (8 * floats * plan.tile))
        slab = min(share, plan.tile * power_of_two_below(n_tiles))
    n_threads = max(1, min(n_threads, _working_memory(device) // plan.tile_bytes))
    return Slabs(float64.to_device(plan, device), slab, n_threads)


def _working_memory(device: Any) -> int:
    if device.platform == "cpu":
        return min(_HOST_MEMORY, psutil.virtual_memory().total // 4)
    return power_of_two_below(memory.free_bytes(device) / 3)
