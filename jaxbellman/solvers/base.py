"""What every solver is asked, and what it answers."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxbellman.model.chains import ChainForm, Values
from jaxbellman.numerics.arrays import take

PerMember = Float[Array, "B G"]
Norm = Callable[[Array], Array]  # over states: the maximum, or the sum for a transposed chain


class Goal(NamedTuple):
    """A solution x is good enough with an error of at most max(absolute, relative * norm(x))."""

    absolute: Float[Array, "B G"]
    relative: Float[Array, "B G"]
    horizon: Float[Array, "B G"]  # the error is at most the residual times this
    steps_left: Int[Array, "B G"]  # 0 for a member that needs nothing
    round: Int[Array, ""]  # how often this solver has been asked before
    norm: Norm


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


class Direction(NamedTuple):
    """Each gamma's source as a multiple of one vector for each policy, and what that leaves."""

    vector: Float[Array, "S B"]  # of norm 1
    multiples: PerMember
    rest: PerMember  # a norm
    is_leader: Bool[Array, "B G"]

    @property
    def fits(self) -> Bool[Array, "B G"]:
        return self.rest <= 1e-3 * jnp.abs(self.multiples)


def common_direction(source: Values, wanted: Array, norm: Norm) -> Direction:
    """That of the largest source, in which rounding has the least part."""
    sizes, (n_states, n_policies, n_gammas) = norm(source), source.shape
    leader = jnp.argmax(jnp.where(wanted, sizes, -1), axis=1)
    size = jnp.take_along_axis(sizes, leader[:, None], axis=1)[:, 0]
    # Flat indices, since XLA would copy the source into another layout for any other gather.
    rows = jnp.arange(n_states * n_policies).reshape(n_states, n_policies)
    vector = take(source.ravel(), rows * n_gammas + leader) / jnp.where(size > 0, size, 1)
    peak = jnp.abs(vector).argmax(axis=0) * n_policies + rows[0]
    at_peak = take(vector.ravel(), peak)[:, None]
    multiples = take(source.reshape(-1, n_gammas), peak) / jnp.where(at_peak != 0, at_peak, 1)
    rest = norm(source - multiples * vector[..., None])
    return Direction(vector, multiples, rest, jnp.arange(n_gammas) == leader[:, None])
