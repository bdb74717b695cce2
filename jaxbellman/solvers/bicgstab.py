"""BiCGStab, for chains that mix too slowly for sweeps and whose factors are too dense.

It can stall or break down, so it is never the last resort, and it only keeps its best iterate.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxbellman.model.chains import Chain, ChainForm, Values
from jaxbellman.numerics.arrays import pytree, static
from jaxbellman.solvers.base import Goal, Proposal, Solver

_ITERATIONS_AT_ONCE = 4
_DIFFUSION = 30  # a random walk on a grid takes this many products times the root of the horizon
_ROUNDS = 2  # one to solve, and one to make up for the drift of its own residual


class _Iterate(NamedTuple):
    values: Values
    residual: Values
    direction: Values
    overlap: Float[Array, "B G"]  # of the residual with the shadow


class _Search(NamedTuple):
    iterate: _Iterate
    best: Values
    least: Float[Array, "B G"]  # the best iterate's residual
    steps: Int[Array, "B G"]
    running: Bool[Array, "B G"]


@pytree
class BiCGStab(Solver):
    name = "bicgstab"
    form: ChainForm
    patience: int = static()  # products with P in one round, where that should be enough
    gamble: int = static()  # and where it may well not be

    @property
    def stride(self) -> int:
        return 2 * _ITERATIONS_AT_ONCE

    def solve(self, chain: Chain, gammas: Array, source: Values, goal: Goal) -> Proposal:
        size = goal.norm(source)
        unit = jnp.where(size > 0, size, 1)
        source /= unit
        # A sparse source would make a poor shadow, being orthogonal to most residuals.
        shadow = 2 + jnp.sin(jnp.arange(len(source)) ** 2.0)[:, None, None]

        def apply(vector: Values) -> Values:
            return vector - gammas * chain.expect(vector)

        def ratio(top: Array, bottom: Array) -> Array:
            return jnp.where(bottom != 0, top / bottom, 0)

        def advance(_: int, now: _Iterate) -> _Iterate:
            moved = apply(now.direction)
            alpha = ratio(now.overlap, (shadow * moved).sum(axis=0))
            halfway = now.residual - alpha * moved
            image = apply(halfway)
            omega = ratio((image * halfway).sum(axis=0), (image * image).sum(axis=0))
            residual = halfway - omega * image
            overlap = (shadow * residual).sum(axis=0)
            direction = residual + ratio(overlap * alpha, now.overlap * omega) * (
                now.direction - omega * moved
            )
            return _Iterate(
                now.values + alpha * now.direction + omega * halfway, residual, direction, overlap
            )

        def search(state: _Search) -> _Search:
            iterate = jax.lax.fori_loop(0, _ITERATIONS_AT_ONCE, advance, state.iterate)
            residual = goal.norm(iterate.residual)
            better = state.running & (residual < state.least) & jnp.isfinite(iterate.overlap)
            allowed = jnp.maximum(goal.absolute / unit, goal.relative * goal.norm(iterate.values))
            steps = state.steps + self.stride * state.running
            running = (
                state.running & (residual * goal.horizon > allowed) & (steps <= limit - self.stride)
            )
            best = jnp.where(better, iterate.values, state.best)
            return _Search(iterate, best, jnp.where(better, residual, state.least), steps, running)

        likely = _DIFFUSION * jnp.sqrt(goal.horizon) <= self.patience
        limit = jnp.minimum(goal.steps_left, jnp.where(likely, self.patience, self.gamble))
        limit = jnp.where(goal.round < _ROUNDS, limit, 0)
        zeros = jnp.zeros_like(source)
        first = _Iterate(zeros, source, source, (shadow * source).sum(axis=0))
        start = _Search(
            first, zeros, jnp.ones_like(size), jnp.zeros_like(limit), limit >= self.stride
        )
        end = jax.lax.while_loop(lambda state: state.running.any(), search, start)
        return Proposal(end.best * unit, end.steps)
