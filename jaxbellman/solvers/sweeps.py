"""Shared sweeps: v = sum over k of gamma^k P^k r, so one sequence d_k = P^k r serves every gamma.

Each d_k is an average of the one before, so all later terms lie between min(d_k) and max(d_k).
That range bounds the rest of the series, and its midpoint estimates it.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxbellman.model.chains import Chain, ChainForm, Values
from jaxbellman.numerics.arrays import largest_magnitude, pytree, static, twice
from jaxbellman.solvers.base import Goal, PerMember, Proposal, Solver, common_direction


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
    power: PerMember  # gamma^(steps + 1), the weight of the next term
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
    name = "sweeps"
    form: ChainForm
    block: int = static()  # sweeps between two tests
    can_end: bool = static()
    patience: int | None = static(default=None)  # give up on needing more sweeps than this
    grace: int = static(default=0)  # but not within this many, as a chain may show no gain at first

    @property
    def stride(self) -> int:
        return self.block

    def solve(self, chain: Chain, gammas: Array, source: Values, goal: Goal) -> Proposal:
        # Blocks are shorter where each gamma has its own terms, to take no more room.
        shorter = dataclasses.replace(self, block=max(2, self.block // source.shape[2]))
        series = shorter.sum_series(chain, gammas, source, goal)
        return Proposal(series.values, series.steps)

    def sum_series(self, chain: Chain, gammas: Array, source: Values, goal: Goal) -> Series:
        """`source` may be [S, B, 1], and then the gammas share every sweep."""

        def add_block(state: tuple[Values, Values, _Progress]) -> tuple[Values, Values, _Progress]:
            values, term, progress = state
            terms = next_terms(chain, term, self.block)
            term = terms[-1]
            weights = jnp.where(progress.running, progress.power, 0) * powers[:-1]
            added = progress.power * powers[:-1].sum(axis=0)
            advanced = progress._replace(
                steps=progress.steps + self.block,
                power=progress.power * powers[-1],
                sum_low=progress.sum_low + added * progress.low,
                sum_high=progress.sum_high + added * progress.high,
                mass=progress.mass + added * jnp.maximum(-progress.low, progress.high),
            )
            now = self._assess(self._range(term), progress, advanced, goal)
            # The tail joins the last block, which spares a pass over the values.
            tail = jnp.where(progress.running & ~now.running, now.tail, 0)
            values = add_terms(values, weights, terms) + tail
            return unless_abandoned(values, now.running & now.abandoned), term, now

        powers = powers_of(gammas, self.block)
        low, high = self._range(source)
        zeros = jnp.zeros_like(goal.absolute)
        fresh = _Progress(
            running=jnp.ones_like(zeros, bool),
            steps=jnp.zeros_like(goal.steps_left),
            power=gammas,
            low=zeros,
            high=zeros,
            sum_low=zeros + low,
            sum_high=zeros + high,
            mass=zeros + jnp.maximum(-low, high),
            tail=zeros,
            truncation=zeros + jnp.inf,
            abandoned=jnp.array(False),
        )
        first = self._assess((low, high), fresh, fresh, goal)
        values, _, end = jax.lax.while_loop(
            lambda state: state[2].running.any() & ~state[2].abandoned,
            add_block,
            (source + jnp.where(first.running, 0, first.tail), source, first),
        )
        truncation = jnp.where(end.running, jnp.inf, end.truncation)
        return Series(values, end.steps, truncation, end.mass, end.tail)

    def sum_multiples(self, chain: Chain, gammas: Array, source: Values, goal: Goal) -> Series:
        """Share the sweeps among sources that are multiples of one, as cotangents tend to be."""
        wanted = goal.steps_left > 0
        direction = common_direction(source, wanted, goal.norm)
        multiples = jnp.where(wanted & direction.fits, direction.multiples, 0)
        sizes = jnp.abs(multiples)
        goal = goal._replace(
            absolute=goal.absolute / jnp.where(sizes > 0, sizes, 1),
            steps_left=jnp.where(sizes > 0, goal.steps_left, 0),
        )
        unit = self.sum_series(chain, gammas, direction.vector[..., None], goal)
        truncation = jnp.where(sizes > 0, sizes * unit.truncation, 0)
        truncation += goal.horizon * direction.rest
        return Series(
            values=multiples * unit.values,
            steps=unit.steps,
            truncation=jnp.where(wanted & direction.fits, truncation, jnp.inf),
            mass=sizes * unit.mass,
            tail=multiples * unit.tail,
        )

    def _range(self, term: Values) -> tuple[Array, Array]:
        """Bounds on this term and all later ones."""
        if not self.can_end:
            return term.min(axis=0), term.max(axis=0)
        # Terms fade to 0, which is then the midpoint, and exact at terminal states.
        size = largest_magnitude(term)
        return -size, size

    def _assess(
        self, extremes: tuple[Array, Array], before: _Progress, now: _Progress, goal: Goal
    ) -> _Progress:
        """Bound the rest of the series, and stop the members for which it is small."""
        low, high = extremes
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
        slow = self.is_too_slow(before.truncation, truncation, allowed, now.steps)
        return now._replace(abandoned=(now.running & slow).any())

    def is_too_slow(self, before: Array, now: Array, allowed: Array, steps: Array) -> Array:
        """Whether an error that fell this much in one block would outlast the patience."""
        if self.patience is None:
            return jnp.zeros(now.shape, bool)
        gain = jnp.log(before / now) / self.block
        return (jnp.log(now / allowed) > gain * (self.patience - steps)) & (steps > self.grace)


def next_terms(chain: Chain, term: Values, count: int) -> Float[Array, "count S B G"]:
    # A scan, since XLA would fuse unrolled gathers into each other and repeat them.
    return jax.lax.scan(lambda term, _: twice(chain.expect(term)), term, length=count)[1]


def unless_abandoned(values: Values, abandoned: Bool[Array, "B G"]) -> Values:
    """Whoever takes over from an abandoned series starts from zero, where gammas share work."""
    return jnp.where(abandoned, 0, values)


def powers_of(gammas: Array, highest: int) -> Float[Array, "highest+1 B G"]:
    return jnp.stack([gammas**k for k in range(highest + 1)])


def add_terms(values: Values, weights: Array, terms: Array) -> Values:
    return sum((weight * term for weight, term in zip(weights, terms, strict=True)), values)
