"""What every solver is asked, and what it answers."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float, Int

from jaxbellman.model.chains import ChainForm, Values


class Goal(NamedTuple):
    """A solution x is good enough with an error of at most max(absolute, relative * norm(x))."""

    absolute: Float[Array, "B G"]
    relative: Float[Array, "B G"]
    horizon: Float[Array, "B G"]  # the error is at most the residual times this
    steps_left: Int[Array, "B G"]  # 0 for a member that needs nothing
    round: Int[Array, ""]  # how often this solver has been asked before
    norm: Callable[[Array], Array]  # over states: the maximum, or the sum for a transposed chain


class Proposal(NamedTuple):
    values: Values
    steps: Int[Array, "B G"]
    provisional: Bool[Array, "B G"] | bool = False  # ask again, even if this one gains nothing


class Solver(abc.ABC):
    """A pytree: static settings, and any index arrays that the host has prepared."""

    name: str
    form: ChainForm

    @abc.abstractmethod
    def solve(
        self, chain: Any, gammas: Float[Array, "B G"], source: Values, goal: Goal
    ) -> Proposal:
        """Approximate x = source + gamma P x for every policy of the chain and every gamma."""

    @property
    def stride(self) -> int:
        """The fewest steps that it can take."""
        return 1
