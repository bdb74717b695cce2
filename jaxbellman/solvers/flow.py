"""Sweeps on the transposed chain, where d_k = (P^T)^k d_0 is mass that flows forward.

Mass has no range to bound the tail by. Once it has settled, the tail is the last term repeated, and
what that misses is at most the last change; once it has drained, the tail is nothing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxbellman.model.chains import Chain, Values
from jaxbellman.numerics.arrays import pytree
from jaxbellman.solvers.base import Goal, PerMember
from jaxbellman.solvers.sweeps import (
    Series,
    Sweeps,
    add_terms,
    next_terms,
    powers_of,
    unless_abandoned,
)


class _State(NamedTuple):
    series: Series
    term: Values
    term_size: Float[Array, "B #G"]  # no later term is larger
    power: PerMember  # the weight of the next term
    net_mass: PerMember  # the norm of the sum is at least this
    errors: Float[Array, "2 B G"]  # if the mass has settled, and if it has drained
    running: Bool[Array, "B G"]
    abandoned: Bool[Array, ""]


@pytree
class FlowSweeps(Sweeps):
    def sum_series(self, chain: Chain, gammas: Array, source: Values, goal: Goal) -> Series:
        powers = powers_of(gammas, self.block)

        def add_block(state: _State) -> _State:
            terms = next_terms(chain, state.term, self.block)
            weights = jnp.where(state.running, state.power, 0) * powers[:-1]
            power = state.power * powers[-1]
            steps = state.series.steps + self.block * state.running
            size, net = goal.norm(terms[-1]), jnp.abs(terms[-1].sum(axis=0))
            drained = power * size
            settled = power / (1 - gammas) * goal.norm(terms[-1] - terms[-2])
            tail = jnp.where(settled < drained, power / (1 - gammas), 0)
            errors = goal.horizon * jnp.stack([settled, drained])
            error = goal.horizon * jnp.where(settled < drained, settled, drained)
            net_mass = state.net_mass + weights.sum(axis=0) * net
            allowed = jnp.maximum(goal.absolute, goal.relative * (net_mass + tail * net))
            # Rounding keeps a settled term from ever being quite still.
            still = settled <= 2.0**-50 / (1 - gammas) * drained
            running = state.running & (error > allowed) & ~(still & (gammas < 1))
            running &= steps <= goal.steps_left - self.block
            stops = state.running & ~running
            weights = weights.at[-1].add(jnp.where(stops, tail, 0))
            slow = self.is_too_slow(state.errors, errors, allowed, steps) | jnp.isnan(errors)
            abandoned = (running & slow.all(axis=0)).any()
            values = add_terms(state.series.values, weights, terms)
            series = state.series._replace(
                values=unless_abandoned(values, running & abandoned),
                steps=steps,
                truncation=jnp.where(stops, error, state.series.truncation),
                mass=state.series.mass + weights.sum(axis=0) * state.term_size,
            )
            return _State(series, terms[-1], size, power, net_mass, errors, running, abandoned)

        zeros, size = jnp.zeros_like(gammas), goal.norm(source)
        running = goal.steps_left >= self.block
        first_term = Series(
            values=jnp.where(running, source, 0),
            steps=jnp.zeros_like(goal.steps_left),
            truncation=zeros + jnp.inf,
            mass=zeros + size,
            tail=zeros,  # it is part of the mass
        )
        start = _State(
            series=first_term,
            term=source,
            term_size=size,
            power=gammas,
            net_mass=zeros + jnp.abs(source.sum(axis=0)),
            errors=jnp.full((2, *gammas.shape), jnp.inf),
            running=running,
            abandoned=jnp.array(False),
        )
        return jax.lax.while_loop(
            lambda state: state.running.any() & ~state.abandoned, add_block, start
        ).series
