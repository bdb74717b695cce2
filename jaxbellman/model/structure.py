"""What is fixed about a model: its sizes, its names and which outcomes can follow which pair."""

from __future__ import annotations

import abc
import dataclasses
import functools
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np
from jaxtyping import Bool

from jaxbellman.numerics.arrays import AnyArray

if TYPE_CHECKING:
    from jaxbellman.model.chains import ChainForm
    from jaxbellman.model.graph import Graph


class Storage(Protocol):
    """The transition probabilities, in the one way that the mathematics meets them."""

    @property
    def probabilities(self) -> AnyArray:
        """Of each outcome, normalised."""
        ...

    def expect(self, values: AnyArray, careful: bool = False) -> AnyArray:
        """Expected next values [S, A, ...], from values [S, ...]."""
        ...

    def expect_under(self, policy: AnyArray, values: AnyArray, careful: bool) -> AnyArray:
        """The same averaged over a policy [S, A, B], from values [S, B, G]."""
        ...

    def edge_weights(self, graph: Graph, policy: AnyArray) -> AnyArray:
        """The entries [E, B] of P_pi on the edges of the model's graph."""
        ...

    def roundings(self, careful: bool) -> int:
        """The most roundings that one term of an expectation meets."""
        ...


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Structure(abc.ABC):
    """The static part of an `MDP`. Models with equal structures can be stacked and vmapped."""

    terminal: Bool[np.ndarray, "S"]
    available: Bool[np.ndarray, "S A"]  # False at terminal states, which have no outcomes
    tolerance: float  # how far from 1 a row may sum; infinite under normalize=True
    state_names: tuple[str, ...] | None
    action_names: tuple[str, ...] | None

    is_listed: ClassVar[bool] = True  # whether its outcomes are stored

    @abc.abstractmethod
    def sum_outcomes(self, per_outcome: AnyArray) -> AnyArray:
        """Sums [S, A] over the outcomes of each pair."""

    @abc.abstractmethod
    def spread(self, per_pair: AnyArray) -> AnyArray:
        """Give each outcome the number of its pair."""

    @abc.abstractmethod
    def locate(self, outcomes: np.ndarray) -> tuple[np.ndarray, ...]:
        """The state, action, next state and done flag of outcomes, given by flat index."""

    @abc.abstractmethod
    def store(self, probabilities: AnyArray) -> Storage:
        """Arrange the outcomes' probabilities for fast products."""

    @abc.abstractmethod
    def mixed_form(self) -> ChainForm:
        """The way to apply P_pi without forming it."""

    @abc.abstractmethod
    def flow_form(self) -> ChainForm:
        """The same for its transpose."""

    @abc.abstractmethod
    def explicit_form(self, deterministic: bool) -> ChainForm | None:
        """The cheapest way to hold the entries of P_pi, if they can be held."""

    @property
    @abc.abstractmethod
    def graph(self) -> Graph | None:
        """The edges that any policy can use, or None where there are too many to be of use."""

    @property
    @abc.abstractmethod
    def sum_roundings(self) -> int:
        """The most roundings that one term of `sum_outcomes` meets."""

    @property
    def can_end(self) -> bool:
        return bool(self.terminal.any())

    @property
    def n_states(self) -> int:
        return self.available.shape[0]

    @property
    def n_actions(self) -> int:
        return self.available.shape[1]

    @functools.cached_property
    def memo(self) -> dict[Any, Any]:
        """Analyses that other layers have made of this structure, kept for as long as it lives."""
        return {}

    def place(self, state: int, action: int | None = None) -> str:
        """How a message names a state or a pair."""
        where = f"state {_name(self.state_names, state)}"
        return where if action is None else f"{where}, action {_name(self.action_names, action)}"

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __hash__(self) -> int:
        return hash(self.available.shape)

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        return type(other) is type(self) and all(
            np.array_equal(value, getattr(other, name))
            for name, value in self.__getstate__().items()
        )


def _name(names: tuple[str, ...] | None, index: int) -> str:
    return repr(names[index]) if names else str(index)
