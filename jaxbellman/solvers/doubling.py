"""Doubling: v += gamma P v, then P = P P and gamma = gamma^2, so k steps add up 2^k terms."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxbellman.model.chains import ChainForm, ExplicitChain, SelectedChain, Values
from jaxbellman.numerics.arrays import pytree, static
from jaxbellman.solvers.base import Goal, Proposal, Solver

_MOST_DOUBLINGS = 64

_State = tuple[Any, Array, Values, Array]  # P^n, gamma^n, the sum of n terms, and log2(n)


@pytree
class Doubling(Solver):
    name = "doubling"
    form: ChainForm
    can_end: bool = static()

    def solve(self, chain: ExplicitChain, gammas: Array, source: Values, goal: Goal) -> Proposal:
        negligible = goal.relative / goal.horizon
        ones = jnp.ones((*source.shape[:2], 1))

        def unfinished(state: _State) -> Array:
            leap, powers, _, doublings = state
            # After n terms the residual is gamma^n P^n source.
            left = powers * leap.expect(ones).max(axis=0) if self.can_end else powers
            wanted = (left > negligible) & (goal.steps_left > 0)
            return wanted.any() & (doublings < _MOST_DOUBLINGS)

        def leap_ahead(state: _State) -> _State:
            leap, powers, values, doublings = state
            if not isinstance(leap, SelectedChain):
                values += powers * leap.expect(values)
                return leap.square(), powers**2, values, doublings + 1
            # Gathers are bound by memory, so make two doublings in one pass over the values.
            two = leap.square()
            three = two.then(leap)
            later = leap.expect(values) + powers * (
                two.expect(values) + powers * three.expect(values)
            )
            return two.square(), powers**4, values + powers * later, doublings + 2

        start: Any = (chain.squarable(), gammas, source, 0)
        values = jax.lax.while_loop(unfinished, leap_ahead, start)[2]
        return Proposal(values, jnp.minimum(goal.steps_left, 1))
