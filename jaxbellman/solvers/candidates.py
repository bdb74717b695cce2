"""Each solver, set up for a job, with estimates of the time and memory that it would take."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxbellman.model.chains import ChainForm, MatrixForm, SelectedForm
from jaxbellman.numerics import threads
from jaxbellman.numerics.arrays import power_of_two_below
from jaxbellman.solvers.base import Solver
from jaxbellman.solvers.bicgstab import BiCGStab
from jaxbellman.solvers.direct import Direct, Factoriser
from jaxbellman.solvers.doubling import Doubling
from jaxbellman.solvers.elimination import Elimination
from jaxbellman.solvers.flow import FlowSweeps
from jaxbellman.solvers.job import Job
from jaxbellman.solvers.lu import DenseLU
from jaxbellman.solvers.schedule import make_schedule
from jaxbellman.solvers.shared import BASIS_LENGTH, Shared
from jaxbellman.solvers.sparse_lu import SparseLU
from jaxbellman.solvers.sweeps import Sweeps

_DOUBLINGS = 15  # enough for gamma = 0.999
_SHARED_STEPS = 45  # typical for gammas from 0.9 to 0.999


class Candidate(NamedTuple):
    build: Callable[[], Solver]  # deferred, since preparing a solver can take a while
    time: float  # nanoseconds for one policy at all gammas; for sweeps, of one sweep
    floats: float  # working memory for one policy
    least_tile: int = 1  # the policies that it needs at once to be efficient


def sweeps(job: Job, patience: int | None = None, grace: int = 0) -> Candidate:
    speed, lanes = job.hardware, 1 if job.can_share else job.n_gammas
    kind = FlowSweeps if job.shape.transposed else Sweeps

    def with_form(form: ChainForm) -> Candidate:
        work = form.work
        least = 4 * speed.lanes if work.multiplied else speed.lanes if work.gathered else 1
        floats = work.stored + max(speed.sweep_block * job.n_states, 2 * job.n_values)
        product = job.product_time(form, job.tile(floats, least), lanes)
        # Test often where a sweep costs much more than adding its term for every gamma.
        adding = 2 * job.n_values * speed.stream + 8 * speed.launch / job.tile(floats, least)
        shortest = 2 if work.multiplied or work.stored > 64 * job.n_states else 4
        block = min(speed.sweep_block, max(shortest, power_of_two_below(8 * adding / product)))
        time = product + adding / block + job.build_time(form) / 30
        return Candidate(
            lambda: kind(form, block, job.can_end, patience, grace), time, floats, least
        )

    return min(map(with_form, job.forms), key=lambda candidate: candidate.time)


def bicgstab(job: Job, patience: int, gamble: int) -> Candidate:
    plain = sweeps(job)
    return plain._replace(
        build=lambda: BiCGStab(plain.build().form, patience, gamble),
        floats=plain.floats + 4 * job.n_values,
    )


class _Factors(NamedTuple):
    """The costs of one factorisation and one solve, each for one of `lanes` side by side."""

    build: Callable[[int], Factoriser]
    factorise: Callable[[int], float]
    solve: Callable[[int], float]
    floats: float
    least_lanes: int = 1


def _direct_or_shared(job: Job, factors: _Factors, form: ChainForm) -> Candidate:
    ways = (_direct, _shared) if job.can_share else (_direct,)
    return min((way(job, factors, form) for way in ways), key=lambda candidate: candidate.time)


def _direct(job: Job, factors: _Factors, form: ChainForm) -> Candidate:
    repeats = job.shape.repeats
    at_once = min(job.gammas_at_once(factors.floats), job.n_gammas // repeats)
    floats = factors.floats * at_once + 2 * form.work.stored
    least = -(-factors.least_lanes // at_once)
    lanes = job.tile(floats, least) * at_once
    time = job.n_gammas * (factors.factorise(lanes) / repeats + factors.solve(lanes * repeats))
    time += job.build_time(form)
    return Candidate(lambda: Direct(factors.build(lanes), at_once, repeats), time, floats, least)


def _shared(job: Job, factors: _Factors, form: ChainForm) -> Candidate:
    speed = job.hardware
    floats = factors.floats + BASIS_LENGTH * job.n_states + 2 * form.work.stored
    lanes = job.tile(floats, factors.least_lanes)
    step = factors.solve(lanes) + (25 * job.n_states + job.n_values) * speed.stream
    step += 25 * speed.launch / lanes
    time = factors.factorise(lanes) + _SHARED_STEPS * step + job.build_time(form)
    time += 20 * job.n_values * speed.stream
    return Candidate(lambda: Shared(factors.build(lanes)), time, floats, factors.least_lanes)


def elimination(job: Job) -> Candidate | None:
    if job.order is None or (form := job.edge_form) is None:
        return None
    (rounds, fill, _), speed, graph = job.order, job.hardware, form.graph
    launches = 6 * len(rounds) * speed.launch

    def build(lanes: int) -> Factoriser:
        costs = speed.packet_costs(lanes)
        schedule = job.remember(
            ("schedule", costs), lambda: make_schedule(rounds, graph.sources, graph.targets, costs)
        )
        return Elimination(form, schedule)

    def time(terms: float) -> Callable[[int], float]:
        return lambda lanes: terms * speed.path + (2 * terms * speed.index + launches) / lanes

    factorise, solve = time(fill.products + 2 * fill.entries), time(3.5 * fill.entries)
    # Enough lanes to repay the launches, and more than the fewest while the table stays small.
    cached = min(2 * speed.tile_bytes / fill.entries, 8 * speed.lanes)
    least_lanes = power_of_two_below(
        max(2 * speed.lanes, cached, launches / (2 * fill.entries * speed.path))
    )
    return _direct_or_shared(
        job, _Factors(build, factorise, solve, fill.entries, least_lanes), form
    )


def lu(job: Job) -> Candidate | None:
    speed, size, form = job.hardware, job.n_states**2, job.explicit_form
    if form is None:
        return None
    factors = _Factors(
        build=lambda _: DenseLU(
            form, on_host=speed.is_host and job.n_policies == 1 and size >= 10**6
        ),
        factorise=lambda _: (
            size * (job.n_states / 3 * speed.factorise + 40 * speed.stream) + 4000 * speed.stream
        ),
        solve=lambda _: size * 4 * speed.stream + 3000 * speed.stream,
        floats=3 * size,
    )
    return _direct_or_shared(job, factors, form)


def sparse_lu(job: Job) -> Candidate | None:
    graph, form, n_states = job.structure.graph, job.explicit_form, job.n_states
    if graph is None or isinstance(form, MatrixForm):
        return None
    entries, products = job.order.fill if job.order else job.rough_fill()
    cores = 1 if job.hardware.is_host else threads.n_cores()

    def rank() -> Any:
        """SuperLU's own order ignores the edges' direction, which can be very much worse."""
        is_far_better = job.rough_fill().products > 10 * products + 1000 * n_states
        return job.order.rank if job.order and is_far_better else None

    factors = _Factors(
        build=lambda _: SparseLU(form, rank()),
        factorise=lambda lanes: (
            (150e3 + 200 * n_states + 10 * entries + 0.3 * products) / min(lanes, cores)
        ),
        solve=lambda lanes: (10 * n_states + 0.8 * entries) / min(lanes, cores) + 200e3 / lanes,
        floats=2 * entries,
        least_lanes=cores,
    )
    return _direct_or_shared(job, factors, form)


def doubling(job: Job) -> Candidate | None:
    speed, form = job.hardware, job.explicit_form
    if form is None:
        return None
    if isinstance(form, SelectedForm) and form.width == 1:
        floats = 4 * job.n_states
        step = job.n_states * 3 * speed.index + job.n_values * (speed.gather + 2 * speed.stream)
    else:
        size = job.n_states**2
        floats = 3 * size
        step = size * ((job.n_states + job.n_gammas / 2) * speed.multiply + 4 * speed.stream)
        step += 6 * job.n_values * speed.stream + 100 * speed.stream * 20
    step += 5 * speed.launch / job.tile(floats)
    return Candidate(lambda: Doubling(form, job.can_end), _DOUBLINGS * step, floats)


DIRECT: dict[str, Callable[[Job], Candidate | None]] = {
    Elimination.name: elimination,
    DenseLU.name: lu,
    SparseLU.name: sparse_lu,
    Doubling.name: doubling,
}
