"""Doubling: v += gamma P v, then P = P P and gamma = gamma^2, so k steps add up 2^k terms."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxbellman.model.chains import ChainForm, ExplicitChain, Values
from jaxbellman.numerics.arrays import pytree
from jaxbellman.solvers.base import Goal, Proposal, Solver

_MOST_DOUBLINGS = 64


@pytree
class Doubling(Solver):
    name = "doubling"
    form: ChainForm

    def solve(self, chain: ExplicitChain, gammas: Array, source: Values, goal: Goal) -> Proposal:
        # What is left of the source after n terms is the residual, at most gamma^n times as large.
        negligible = goal.relative / goal.horizon

        def unfinished(state: tuple[Any, Array, Values, Array]) -> Array:
            _, powers, _, doublings = state
            wanted = (powers > negligible) & (goal.steps_left > 0)
            return wanted.any() & (doublings < _MOST_DOUBLINGS)

        def double(state: tuple[Any, Array, Values, Array]) -> tuple[Any, Array, Values, Array]:
            leap, powers, values, doublings = state
            return leap.square(), powers**2, values + powers * leap.expect(values), doublings + 1

        start: Any = (chain.squarable(), gammas, source, 0)
        values = jax.lax.while_loop(unfinished, double, start)[2]
        return Proposal(values, jnp.minimum(goal.steps_left, 1))
