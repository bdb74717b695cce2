"""Each solver, set up for a job, with estimates of the time and memory that it would take."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from jaxbellman.model.chains import ChainForm, EdgeForm, MatrixForm, SelectedForm
from jaxbellman.model.structure import Structure
from jaxbellman.numerics import threads
from jaxbellman.numerics.arrays import T, power_of_two_below
from jaxbellman.solvers import ordering
from jaxbellman.solvers.base import Solver
from jaxbellman.solvers.bicgstab import BiCGStab
from jaxbellman.solvers.direct import Direct, Factoriser
from jaxbellman.solvers.doubling import Doubling
from jaxbellman.solvers.elimination import Elimination
from jaxbellman.solvers.flow import FlowSweeps
from jaxbellman.solvers.hardware import Hardware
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


class Shape(NamedTuple):
    """What the choice of a solver may depend on. The values of the gammas are not part of it."""

    n_policies: int
    n_gammas: int
    deterministic: bool
    stops: bool = False  # the chain is cut short at some states
    shared_source: bool = True  # every gamma has the same source
    transposed: bool = False
    repeats: int = 1  # how often each gamma comes in a row


@dataclasses.dataclass(frozen=True)
class Job:
    structure: Structure
    hardware: Hardware
    shape: Shape
    memory: int  # bytes that the tiles in flight may take together

    @property
    def n_states(self) -> int:
        return self.structure.n_states

    @property
    def n_policies(self) -> int:
        return self.shape.n_policies

    @property
    def n_gammas(self) -> int:
        return self.shape.n_gammas

    @property
    def n_values(self) -> int:
        """For one policy."""
        return self.n_states * self.n_gammas

    @property
    def can_end(self) -> bool:
        return self.structure.can_end or self.shape.stops

    @property
    def can_share(self) -> bool:
        """Whether the gammas' sources are likely to be multiples of one, as cotangents are."""
        return self.shape.repeats == 1 and (self.shape.shared_source or self.shape.transposed)

    def tile(self, floats: float, least: int = 1) -> int:
        """How many policies to solve at once, if each takes this many floats."""
        floats += 2 * self.structure.available.size + 4 * self.n_values
        wanted = max(self.hardware.tile_bytes / (8 * floats), least)
        return min(power_of_two_below(min(wanted, self.memory / (8 * floats))), self.n_policies)

    def gammas_at_once(self, floats_per_gamma: float) -> int:
        room = max(self.hardware.tile_bytes, min(16 * 8 * floats_per_gamma, self.memory / 4))
        return max(1, min(self.n_gammas, int(room / (8 * floats_per_gamma))))

    def product_time(self, form: ChainForm, tile: int, lanes: int = 1) -> float:
        """Of P_pi times `lanes` vectors, for one policy of a tile."""
        work, speed = form.work, self.hardware
        return (
            work.gathered * (speed.gather * lanes + speed.index / tile)
            + work.scattered * (speed.gather * lanes + speed.index)
            + work.multiplied * (speed.multiply * lanes + 2 * speed.stream / tile)
            + work.stored * speed.stream
            + speed.launch / tile
        )

    def build_time(self, form: ChainForm) -> float:
        return (4 * form.work.built + 10 * form.work.stored) * self.hardware.stream

    def _oriented(self, form: ChainForm | None) -> Any:
        return form.transposed() if form and self.shape.transposed else form

    @functools.cached_property
    def forms(self) -> list[ChainForm]:
        mixed = self.structure.flow_form() if self.shape.transposed else self.structure.mixed_form()
        return [form for form in (mixed, self.explicit_form, self.edge_form) if form]

    @functools.cached_property
    def explicit_form(self) -> Any:
        return (
            self._oriented(self.structure.explicit_form(self.shape.deterministic)) or self.edge_form
        )

    @functools.cached_property
    def edge_form(self) -> EdgeForm | None:
        return self.structure.graph and self._oriented(EdgeForm(self.structure.graph))

    @functools.cached_property
    def order(self) -> ordering.Order | None:
        """Of an elimination, where there is one of a size worth planning."""
        form, most = self.edge_form, self.hardware.most_paths + 20 * self.n_states
        return form and self.remember(
            "order", lambda: ordering.find_order(form.graph.adjacency(), most)
        )

    def remember(self, name: Hashable, analyse: Callable[[], T]) -> T:
        memo, key = self.structure.memo, (name, self.hardware, self.shape.transposed)
        if key not in memo:
            memo[key] = analyse()
        return memo[key]


def sweeps(job: Job, patience: int | None = None) -> Candidate:
    speed, lanes = job.hardware, 1 if job.can_share else job.n_gammas
    kind = FlowSweeps if job.shape.transposed else Sweeps

    def with_form(form: ChainForm) -> Candidate:
        work = form.work
        least = 4 * speed.lanes if work.multiplied else speed.lanes if work.gathered else 1
        floats = work.stored + max(speed.sweep_block * job.n_states, 2 * job.n_values)
        product = job.product_time(form, job.tile(floats, least), lanes)
        # Test often where a sweep costs much more than adding its term for every gamma.
        adding = 2 * job.n_values * speed.stream + 8 * speed.launch / job.tile(floats, least)
        block = min(speed.sweep_block, max(2, power_of_two_below(16 * adding / product)))
        time = product + adding / block + job.build_time(form) / 30
        return Candidate(lambda: kind(form, block, job.can_end, patience), time, floats, least)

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
    (rounds, fill), speed, graph = job.order, job.hardware, form.graph

    launches = 6 * len(rounds) * speed.launch

    def build(lanes: int) -> Factoriser:
        costs = speed.packet_costs(lanes)
        schedule = job.remember(
            ("schedule", costs), lambda: make_schedule(rounds, graph.sources, graph.targets, costs)
        )
        return Elimination(form, schedule)

    def time(terms: float) -> Callable[[int], float]:
        return lambda lanes: terms * speed.path + (2 * terms * speed.index + launches) / lanes

    factorise, solve = time(fill.products + 2 * fill.entries), time(2 * fill.entries)
    least_lanes = max(
        2 * speed.lanes, power_of_two_below(launches / (2 * fill.entries * speed.path))
    )
    return _direct_or_shared(
        job, _Factors(build, factorise, solve, fill.entries, least_lanes), form
    )


def lu(job: Job) -> Candidate | None:
    speed, size, form = job.hardware, job.n_states**2, job.explicit_form
    if form is None:
        return None
    factors = _Factors(
        build=lambda _: DenseLU(form),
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
    entries, products = (
        job.order[1]
        if job.order
        else job.remember("fill", lambda: ordering.estimate_fill(graph.adjacency()))
    )
    cores = 1 if job.hardware.is_host else threads.n_cores()
    factors = _Factors(
        build=lambda _: SparseLU(form),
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
        step = size * ((job.n_states + 2 * job.n_gammas) * speed.multiply + 4 * speed.stream)
        step += 6 * job.n_values * speed.stream + 100 * speed.stream * 20
    step += 5 * speed.launch / job.tile(floats)
    return Candidate(lambda: Doubling(form, job.can_end), _DOUBLINGS * step, floats)


DIRECT: dict[str, Callable[[Job], Candidate | None]] = {
    Elimination.name: elimination,
    DenseLU.name: lu,
    SparseLU.name: sparse_lu,
    Doubling.name: doubling,
}
