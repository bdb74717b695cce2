"""Sweeps on the transposed chain, where d_k = (P^T)^k d_0 is mass that flows forward.

Mass has no range to bound the tail by. Once it has settled, the tail is the last term repeated, and
what that misses is at most the last change; once it has drained, the tail is nothing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxbellman.model.chains import Chain, Values
from jaxbellman.numerics.arrays import pytree
from jaxbellman.solvers.base import Goal, Proposal
from jaxbellman.solvers.sweeps import Sweeps, add_terms


class _State(NamedTuple):
    values: Values
    term: Values
    power: Float[Array, "B G"]  # the weight of the next term
    size: Float[Array, "B G"]  # the weighted mass so far
    errors: Float[Array, "2 B G"]  # if the mass has settled, and if it has drained
    steps: Int[Array, "B G"]
    running: Bool[Array, "B G"]
    abandoned: Bool[Array, ""]


@pytree
class FlowSweeps(Sweeps):
    def solve(self, chain: Chain, gammas: Array, source: Values, goal: Goal) -> Proposal:
        return self.suited_to(source)._sum_flow(chain, gammas, source, goal)

    def _sum_flow(self, chain: Chain, gammas: Array, source: Values, goal: Goal) -> Proposal:
        powers = self.powers(gammas)

        def add_block(state: _State) -> _State:
            terms = self.next_terms(chain, state.term)
            weights = jnp.where(state.running, state.power, 0) * powers[:-1]
            power, steps = state.power * powers[-1], state.steps + self.block * state.running
            drained = power * goal.norm(terms[-1])
            settled = power / (1 - gammas) * goal.norm(terms[-1] - terms[-2])
            tail = jnp.where(settled < drained, power / (1 - gammas), 0)
            errors = goal.horizon * jnp.stack([settled, drained])
            error = jnp.nanmin(errors, axis=0)
            mass = jnp.abs(terms[-1].sum(axis=0))
            size = state.size + weights.sum(axis=0) * mass
            allowed = jnp.maximum(goal.absolute, goal.relative * (size + tail * mass))
            # Rounding keeps a settled term from ever being quite still.
            still = settled <= 2.0**-50 / (1 - gammas) * drained
            running = state.running & (error > allowed) & ~(still & (gammas < 1))
            running &= steps <= goal.steps_left - self.block
            weights = weights.at[-1].add(jnp.where(state.running & ~running, tail, 0))
            slow = self.is_too_slow(state.errors, errors, allowed, steps) | jnp.isnan(errors)
            abandoned = (running & slow.all(axis=0)).any()
            values = add_terms(state.values, weights, terms)
            return _State(values, terms[-1], power, size, errors, steps, running, abandoned)

        start = _State(
            values=jnp.broadcast_to(source, (len(source), *gammas.shape)),
            term=source,
            power=gammas,
            size=jnp.broadcast_to(jnp.abs(source.sum(axis=0)), gammas.shape),
            errors=jnp.full((2, *gammas.shape), jnp.inf),
            steps=jnp.zeros_like(goal.steps_left),
            running=goal.steps_left >= self.block,
            abandoned=jnp.array(False),
        )
        end = jax.lax.while_loop(
            lambda state: state.running.any() & ~state.abandoned, add_block, start
        )
        return Proposal(jnp.where(end.running, 0, end.values), end.steps)
