"""What every solver is asked, and what it answers."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxbellman.model.chains import ChainForm, Values


class Goal(NamedTuple):
    """A solution x is good enough with an error of at most max(absolute, relative * max |x|)."""

    absolute: Float[Array, "B G"]
    relative: Float[Array, "B G"]
    horizon: Float[Array, "B G"]  # the error is at most the residual times this
    steps_left: Int[Array, "B G"]  # 0 for a member that needs nothing


class Proposal(NamedTuple):
    values: Values
    steps: Int[Array, "B G"]


class Solver(abc.ABC):
    """A pytree: static settings, and any index arrays that the host has prepared."""

    name: ClassVar[str]
    form: ChainForm

    @abc.abstractmethod
    def solve(self, chain: Any, gammas: Float[Array, "G"], source: Values, goal: Goal) -> Proposal:
        """Approximate x = source + gamma P x for every policy of the chain and every gamma."""

    @property
    def stride(self) -> int:
        """The fewest steps that it can take."""
        return 1


def in_one_step(values: Values, goal: Goal) -> Proposal:
    """The proposal of a direct method."""
    return Proposal(values, jnp.minimum(goal.steps_left, 1))


def by_gamma_groups(
    solve: Callable[[Array, Values], Values], gammas: Array, source: Values, group: int
) -> Values:
    """`solve(gammas, source)` for at most `group` gammas at a time, which bounds its memory."""
    n_gammas = len(gammas)
    if n_gammas <= group:
        return solve(gammas, source)

    def solve_group(index: Array, values: Values) -> Values:
        start = jnp.minimum(index * group, n_gammas - group)  # the last group overlaps
        part = solve(
            jax.lax.dynamic_slice_in_dim(gammas, start, group),
            jax.lax.dynamic_slice_in_dim(source, start, group, axis=2),
        )
        return jax.lax.dynamic_update_slice_in_dim(values, part, start, axis=2)

    return jax.lax.fori_loop(0, -(-n_gammas // group), solve_group, jnp.zeros_like(source))
