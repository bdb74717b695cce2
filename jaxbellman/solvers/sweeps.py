"""Shared sweeps: v = sum over k of gamma^k P^k r, so one sequence d_k = P^k r serves every gamma.

Each d_k is an average of the one before, so all later terms lie between min(d_k) and max(d_k).
That range bounds the rest of the series, and its midpoint estimates it.
"""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxbellman.model.chains import Chain, ChainForm, Values
from jaxbellman.numerics.arrays import pytree, static
from jaxbellman.solvers.base import Goal, Proposal, Solver

PerMember = Float[Array, "B G"]


class Series(NamedTuple):
    """A partial sum with what `evaluation.bound` needs to bound its error."""

    values: Values
    steps: Int[Array, "B G"]
    truncation: PerMember  # bounds the error of the estimated tail
    mass: PerMember  # bounds the sum of gamma^k max |d_k| over the terms added
    tail: PerMember


class _Progress(NamedTuple):
    """Everything about the series but its large arrays."""

    running: Bool[Array, "B G"]
    steps: Int[Array, "B G"]
    power: PerMember  # gamma^steps
    low: PerMember  # the range of all terms to come
    high: PerMember
    sum_low: PerMember  # the range of the partial sum
    sum_high: PerMember
    mass: PerMember
    tail: PerMember
    truncation: PerMember
    abandoned: Bool[Array, ""]


@pytree
class Sweeps(Solver):
    name: ClassVar[str] = "sweeps"
    form: ChainForm
    block: int = static()  # sweeps between two tests
    can_end: bool = static()
    patience: int | None = static(default=None)  # give up on needing more sweeps than this

    @property
    def stride(self) -> int:
        return self.block

    def solve(self, chain: Chain, gammas: Array, source: Values, goal: Goal) -> Proposal:
        series = self.sum_series(chain, gammas, source, goal)
        return Proposal(series.values, series.steps)

    def sum_series(self, chain: Chain, gammas: Array, source: Values, goal: Goal) -> Series:
        """`source` may be [S, B, 1], and then the gammas share every sweep."""

        def add_block(state: tuple[Values, Values, _Progress]) -> tuple[Values, Values, _Progress]:
            values, term, progress = state
            power, added = progress.power, jnp.zeros_like(progress.power)
            for _ in range(self.block):
                weight = jnp.where(progress.running, power, 0)
                values += weight * term
                term = jax.lax.optimization_barrier(chain.expect(term))
                power, added = power * gammas, added + weight
            advanced = progress._replace(
                steps=progress.steps + self.block,
                power=power,
                sum_low=progress.sum_low + added * progress.low,
                sum_high=progress.sum_high + added * progress.high,
                mass=progress.mass + added * jnp.maximum(-progress.low, progress.high),
            )
            return values, term, self._assess(term, progress, advanced, goal)

        zeros = jnp.zeros_like(goal.absolute)
        fresh = _Progress(
            running=jnp.ones_like(zeros, bool),
            steps=jnp.zeros_like(goal.steps_left),
            power=zeros + 1,
            low=zeros,
            high=zeros,
            sum_low=zeros,
            sum_high=zeros,
            mass=zeros,
            tail=zeros,
            truncation=zeros + jnp.inf,
            abandoned=jnp.array(False),
        )
        values, _, end = jax.lax.while_loop(
            lambda state: state[2].running.any() & ~state[2].abandoned,
            add_block,
            (
                jnp.zeros((len(source), *zeros.shape)),
                source,
                self._assess(source, fresh, fresh, goal),
            ),
        )
        # Whoever takes over from an abandoned series starts from zero, where gammas share work.
        return Series(
            values=jnp.where(end.running, 0, values + end.tail),
            steps=end.steps,
            truncation=jnp.where(end.running, jnp.inf, end.truncation),
            mass=end.mass,
            tail=end.tail,
        )

    def _assess(self, term: Values, before: _Progress, now: _Progress, goal: Goal) -> _Progress:
        """Bound the tail that starts at `term`, and stop the members for which it is small."""
        if self.can_end:
            # Terms fade to 0, which is then the estimate: it is exact at terminal states.
            high = jnp.abs(term).max(axis=0)
            low = -high
        else:
            low, high = term.min(axis=0), term.max(axis=0)
        remaining = now.power * goal.horizon
        truncation = remaining * (high / 2 - low / 2)
        least_size = jnp.maximum(now.sum_low + remaining * low, -now.sum_high - remaining * high)
        allowed = jnp.maximum(goal.absolute, goal.relative * least_size)
        running = (truncation > allowed) & (now.steps <= goal.steps_left - self.block)
        now = now._replace(
            running=running,
            low=low,
            high=high,
            tail=remaining * (low / 2 + high / 2),
            truncation=truncation,
        )
        # A member that has stopped keeps its figures, so that it does not depend on its neighbours.
        now = jax.tree.map(lambda new, old: jnp.where(before.running, new, old), now, before)
        abandoned = jnp.array(False)
        if self.patience is not None:
            gained = jnp.log(before.truncation / truncation) / self.block
            hopeless = jnp.log(truncation / allowed) > gained * (self.patience - now.steps)
            # Episodic chains show no gain until the first episodes end, so wait a while.
            abandoned = (now.running & hopeless & (now.steps > self.patience // 16)).any()
        return now._replace(abandoned=abandoned)
