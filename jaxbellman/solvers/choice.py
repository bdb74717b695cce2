"""Choose the solvers for a job, and how many policies they get at once."""

import math

from jaxbellman.errors import InvalidInputError
from jaxbellman.numerics import memory
from jaxbellman.numerics.arrays import power_of_two_below, pytree, static
from jaxbellman.solvers import candidates
from jaxbellman.solvers.base import Solver
from jaxbellman.solvers.candidates import Candidate
from jaxbellman.solvers.job import Job
from jaxbellman.solvers.sweeps import Sweeps

METHODS = ("auto", Sweeps.name, *candidates.DIRECT)

_FAST_MIXING = 40  # the sweeps that a chain needs if it mixes like a random graph
_LOW_GAMMA = 150  # the sweeps that any chain needs at gamma = 0.87
_KRYLOV = 500  # if a direct solver costs this many sweeps, BiCGStab wins at moderate gammas
_GAMBLE = 1500  # and at this many, it is worth a short try at any gamma
_NEVER = 10**6  # a direct solver that costs this many sweeps is not worth compiling


@pytree
class Plan:
    """Solvers in the order in which they are tried, each on the members that are left."""

    solvers: tuple[Solver, ...]
    transposed: bool = static()
    tile: int = static()  # policies at once
    parts: tuple[int, ...] = static()  # and for each solver, how many of those at once
    tile_time: float = static()  # a rough figure, in nanoseconds
    tile_bytes: int = static()

    @property
    def method(self) -> str:
        return "+".join(solver.name for solver in self.solvers)


def make_plan(job: Job, method: str) -> Plan:
    if method == "auto":
        ladder = _choose(job)
    elif method == Sweeps.name:
        ladder = [_expected(candidates.sweeps(job))]
    else:
        ladder = [_insist(job, method)]
    least = max(rung.least_tile for rung in ladder)
    floats, tile = ladder[0].floats, job.tile(ladder[0].floats, least)
    # A later solver takes the tile in parts of the size that suits it, and only those in need.
    tiles = (tile, *(min(tile, job.tile(rung.floats, rung.least_tile)) for rung in ladder[1:]))
    floats = max(rung.floats * part / tile for rung, part in zip(ladder, tiles, strict=True))
    return Plan(
        solvers=tuple(rung.build() for rung in ladder),
        transposed=job.shape.transposed,
        tile=tile,
        parts=tiles,
        tile_time=float(
            power_of_two_below(tile * (ladder[0].time + 3 * job.n_values * job.hardware.index))
        ),
        tile_bytes=power_of_two_below(8 * tile * (floats + 4 * job.n_values)),
    )


def _choose(job: Job) -> list[Candidate]:
    sweeps = candidates.sweeps(job)
    fitting = [
        candidate
        for propose in candidates.DIRECT.values()
        if (candidate := propose(job)) and 8 * candidate.floats <= job.memory
    ]
    direct = min(fitting, key=lambda candidate: candidate.time, default=None)
    # A direct solution is checked by one more product for each gamma; a series bounds itself.
    break_even = direct.time / sweeps.time + job.n_gammas if direct else math.inf
    # One or two gammas may well be low. Of many, some are high, and then only mixing helps.
    few_gammas = job.n_gammas <= 2
    needs_mixing = break_even < _LOW_GAMMA and not few_gammas
    if direct and (break_even < _FAST_MIXING or (needs_mixing and job.sweeps_to_mix > break_even)):
        return [direct]
    last = direct if direct and break_even < _NEVER else sweeps
    if few_gammas and break_even > _KRYLOV:
        products = power_of_two_below(min(1.4 * break_even, _NEVER / 100))
        krylov = candidates.bicgstab(job, products, products // 4 if break_even > _GAMBLE else 0)
        return [_opening(job, _LOW_GAMMA), krylov, last]
    if last is sweeps:
        return [_expected(sweeps)]
    return [_opening(job, power_of_two_below(1.4 * break_even)), last]


def _opening(job: Job, patience: int) -> Candidate:
    """Sweeps that hand over if they are slow. Episodes show no gain until they end."""
    grace = patience // (16 if job.can_end else 64)
    if job.can_end and job.sweeps_to_mix < patience:
        grace = max(grace, int(job.sweeps_to_mix))
    return _expected(candidates.sweeps(job, patience, grace))


def _expected(sweeps: Candidate) -> Candidate:
    return sweeps._replace(time=_FAST_MIXING * sweeps.time)


def _insist(job: Job, method: str) -> Candidate:
    advice = "Use method='auto'."
    candidate = candidates.DIRECT[method](job)
    if candidate is None:
        raise InvalidInputError(
            f"method={method!r} does not apply: this model's factors would be too dense. {advice}"
        )
    memory.require(8 * candidate.floats, f"method={method!r}, for one policy,", advice)
    return candidate
