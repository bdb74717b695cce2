"""Plans for a device, made once for each model and each power of two of the batch size."""

import functools
from typing import Any, NamedTuple

import jax
import psutil

from jaxbellman.model.mdp import MDP
from jaxbellman.model.structure import Structure
from jaxbellman.model.tables import Tables
from jaxbellman.numerics import float64, memory, threads
from jaxbellman.numerics.arrays import power_of_two_above, power_of_two_below
from jaxbellman.solvers.candidates import Job
from jaxbellman.solvers.choice import Plan, make_plan
from jaxbellman.solvers.hardware import hardware_of

_HOST_MEMORY = 1 << 31  # for all tiles in flight: more gains no speed
_SLAB_TIME = 4e6  # nanoseconds: long enough to hide the dispatch, short enough to stay in cache
_WORTH_A_THREAD = 3e5
_GPU_THREADS = 3  # so that copies to and from the device overlap its work


class Slabs(NamedTuple):
    plan: Plan
    slab: int  # policies in one compiled call
    n_threads: int


def device_for(array: Any = None) -> Any:
    """Where a committed array lives, or else the default device."""
    if isinstance(array, jax.Array) and array.committed:
        return min(array.devices(), key=lambda device: device.id)
    default = jax.default_device.value
    return default if isinstance(default, jax.Device) else _first_device(default)


def tables_on(mdp: MDP, device: Any) -> Tables:
    copies = vars(mdp).setdefault("_tables_by_device", {})
    if device not in copies:
        copies[device] = float64.to_device(mdp.operand, device)
    return copies[device]


def for_slabs(
    mdp: MDP, device: Any, n_policies: int, n_gammas: int, deterministic: bool, method: str
) -> Slabs:
    bucket = power_of_two_above(n_policies)
    memo, key = mdp.structure.memo, (device, bucket, n_gammas, deterministic, method)
    if key not in memo:
        memo[key] = _plan_slabs(mdp.structure, device, bucket, n_gammas, deterministic, method)
    return memo[key]


def for_tiles(
    structure: Structure,
    device: Any,
    n_policies: int,
    n_gammas: int,
    deterministic: bool,
    method: str,
) -> Plan:
    hardware = hardware_of(device)
    job = Job(structure, hardware, n_policies, n_gammas, deterministic, _working_memory(device))
    return make_plan(job, method)


def _plan_slabs(
    structure: Structure, device: Any, bucket: int, n_gammas: int, deterministic: bool, method: str
) -> Slabs:
    plan = for_tiles(structure, device, bucket, n_gammas, deterministic, method)
    slab, n_threads = plan.tile, _GPU_THREADS
    if hardware_of(device).is_host:
        whole_time = plan.tile_time * bucket / plan.tile
        n_threads = max(1, min(threads.n_cores(), int(whole_time / _WORTH_A_THREAD)))
        share = power_of_two_below(bucket / n_threads)
        if share < plan.tile:
            plan = for_tiles(structure, device, share, n_gammas, deterministic, method)
        slab = min(share, plan.tile * power_of_two_below(_SLAB_TIME / plan.tile_time))
    n_threads = max(1, min(n_threads, _working_memory(device) // plan.tile_bytes))
    return Slabs(float64.to_device(plan, device), slab, n_threads)


def _working_memory(device: Any) -> int:
    if device.platform == "cpu":
        return min(_HOST_MEMORY, psutil.virtual_memory().total // 4)
    return power_of_two_below(memory.free_bytes(device) / 3)


@functools.cache
def _first_device(platform: str | None) -> Any:
    return jax.local_devices(backend=platform)[0]
