"""A batch to be solved, as the choice of a solver sees it: sizes, structure and hardware."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from jaxbellman.model.chains import ChainForm, EdgeForm
from jaxbellman.model.structure import Structure
from jaxbellman.numerics.arrays import T, power_of_two_below
from jaxbellman.solvers import ordering
from jaxbellman.solvers.hardware import Hardware

_LONGEST_WALK = 50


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
            + (4 * self.structure.available.size * lanes * speed.stream if work.multiplied else 0)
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
            "order", lambda: ordering.find_order(form.graph.adjacency(), most, self.rough_fill)
        )

    def rough_fill(self) -> ordering.Fill:
        graph = self.structure.graph
        assert graph is not None
        return self.remember("fill", lambda: ordering.estimate_fill(graph.adjacency()))

    @property
    def sweeps_to_mix(self) -> float:
        """How soon a random walk on the graph forgets where it began, or else infinity."""
        graph = self.structure.graph
        if graph is None:
            return 0

        def walk() -> float:
            steps = graph.adjacency().astype(float)
            degrees = np.maximum(steps.sum(axis=1), 1)
            signal = np.random.default_rng(0).random(self.n_states)
            for count in range(_LONGEST_WALK):
                if (signal.max() if self.structure.can_end else np.ptp(signal)) < 1e-8:
                    return count
                signal = steps @ signal / degrees
            return np.inf

        return self.remember("sweeps to mix", walk)

    def remember(self, name: Hashable, analyse: Callable[[], T]) -> T:
        memo, key = self.structure.memo, (name, self.hardware, self.shape.transposed)
        if key not in memo:
            memo[key] = analyse()
        return memo[key]
