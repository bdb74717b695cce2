"""The loop that runs evaluation to tolerance: solvers propose, and the Bellman residual judges."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxbellman.evaluation import bound
from jaxbellman.evaluation.bound import Bound
from jaxbellman.evaluation.request import Tolerance
from jaxbellman.evaluation.result import Status
from jaxbellman.model.chains import Chain, Values
from jaxbellman.model.policy import Policy
from jaxbellman.model.tables import Tables
from jaxbellman.numerics.arrays import UNIT_ROUNDOFF, total_roundings
from jaxbellman.operators import backup
from jaxbellman.solvers.base import Goal, Norm, PerMember, Solver
from jaxbellman.solvers.choice import Plan
from jaxbellman.solvers.sweeps import Sweeps


class System(NamedTuple):
    """v = source + gamma P_pi v, for a tile of policies and their gammas."""

    model: Tables
    policy: Policy
    gammas: PerMember
    source: Float[Array, "S B #G"]
    source_size: PerMember  # for r_pi, the largest expected absolute reward
    horizon: PerMember  # bounds the expected discounted length of an episode
    wanted: Bool[Array, "B G"]
    norm: Norm


class Estimate(NamedTuple):
    values: Values
    bound: Bound
    steps: Int[Array, "B G"]


def solve(
    system: System, plan: Plan, tolerance: Tolerance, start: Values | None
) -> tuple[Estimate, Int[Array, "B G"]]:
    """The best estimate that the solvers reach, with its true bound, and each member's status."""
    estimate = zero = _from_zero(system)
    first, ladder = plan.solvers[0], list(zip(plan.solvers, plan.parts, strict=True))
    if start is not None:
        estimate = _warm(system, first, start, estimate)
    elif isinstance(first, Sweeps) and system.source.shape[2] == 1:
        estimate = _open_with_sweeps(system, first, tolerance, estimate)
        ladder = ladder[1:] or ladder
    elif isinstance(first, Sweeps) and plan.transposed:
        estimate = _open_with_sweeps(system, first, tolerance, estimate)
    for solver, part in ladder:
        if part >= len(system.gammas):
            estimate = _refine(solver, tolerance, system, estimate, is_needed=estimate is zero)
        else:
            estimate = _refine_in_parts(solver, tolerance, system, estimate, part)

    out_of_steps = estimate.steps > tolerance.max_steps - plan.solvers[-1].stride
    missed = jnp.where(
        out_of_steps & ~_is_at_floor(estimate.bound, tolerance),
        Status.STEP_LIMIT,
        Status.PRECISION_LIMIT,
    )
    is_met = tolerance.is_met(estimate.bound.error, estimate.bound.scale)
    return estimate, jnp.where(is_met, Status.CONVERGED, missed)


def _refine_in_parts(
    solver: Solver, tolerance: Tolerance, system: System, estimate: Estimate, size: int
) -> Estimate:
    """`size` policies at a time, passing over those that need nothing."""
    policies = jnp.arange(len(system.gammas))

    def refine_part(state: tuple[Estimate, Array]) -> tuple[Estimate, Array]:
        whole, waiting = state
        start = jnp.minimum(waiting.argmax(), len(policies) - size)

        def cut(axis: int, tree: Any) -> Any:
            return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size, axis), tree)

        def paste(axis: int, tree: Any, part: Any) -> Any:
            put = jax.lax.dynamic_update_slice_in_dim
            return jax.tree.map(lambda old, new: put(old, new, start, axis), tree, part)

        by_policy = ("gammas", "source_size", "horizon", "wanted")
        own = system._replace(
            policy=cut(-1, system.policy),
            source=cut(1, system.source),
            **{name: cut(0, getattr(system, name)) for name in by_policy},
        )
        before = Estimate(cut(1, whole.values), *cut(0, whole[1:]))
        part = _refine(solver, tolerance, own, before, is_needed=False)
        after = Estimate(paste(1, whole.values, part.values), *paste(0, whole[1:], part[1:]))
        return after, waiting & (policies >= start + size)

    waiting = _needs_work(solver, tolerance, system, estimate).any(axis=1)
    return jax.lax.while_loop(lambda state: state[1].any(), refine_part, (estimate, waiting))[0]


def _needs_work(solver: Solver, tolerance: Tolerance, system: System, estimate: Estimate) -> Array:
    error, _, scale = estimate.bound
    finished = tolerance.is_met(error, scale) | _is_at_floor(estimate.bound, tolerance)
    return system.wanted & ~finished & (estimate.steps <= tolerance.max_steps - solver.stride)


def _refine(
    solver: Solver, tolerance: Tolerance, system: System, estimate: Estimate, is_needed: bool
) -> Estimate:
    """Correct the values by the solution for their residual, until that stops being of use."""

    def correct(state: tuple[Estimate, Array, Array]) -> tuple[Estimate, Array, Array]:
        estimate, unfinished, round_ = state
        chain = solver.form.build(system.model, system.policy)
        # Members without a bound yet are still zero, so their residual is the source.
        residual = jax.lax.cond(
            (round_ == 0) & (jnp.isinf(estimate.bound.error) | ~unfinished).all(),
            lambda: jnp.where(unfinished, system.source, 0),
            lambda: jnp.where(unfinished, _residual(system, chain, estimate.values), 0),
        )
        goal = _goal(system, tolerance, estimate, unfinished, round_)
        proposal = solver.solve(chain, system.gammas, residual, goal)
        values = jnp.where(unfinished, estimate.values + proposal.values, estimate.values)
        measured = _measure(system, chain, values)
        corrected = Estimate(
            values,
            jax.tree.map(
                lambda new, old: jnp.where(unfinished, new, old), measured, estimate.bound
            ),
            estimate.steps + proposal.steps,
        )
        gained = measured.error - measured.floor < (estimate.bound.error - estimate.bound.floor) / 2
        worth_more = gained | proposal.provisional
        return corrected, unfinished & worth_more & needs_work(corrected), round_ + 1

    needs_work = functools.partial(_needs_work, solver, tolerance, system)

    def correct_if_needed(state: tuple[Estimate, Array, Array]) -> tuple[Estimate, Array, Array]:
        # Always true. Without it XLA builds the chain ahead of a loop that may run no round.
        return jax.lax.cond(state[2] >= 0, correct, lambda same: same, state)

    body = correct if is_needed else correct_if_needed
    start = (estimate, needs_work(estimate), jnp.array(0))
    return jax.lax.while_loop(lambda state: state[1].any(), body, start)[0]


def _residual(system: System, chain: Chain, values: Values) -> Values:
    expected = chain.expect(values, careful=True)
    return backup(system.source, system.gammas, expected) - values


def _measure(system: System, chain: Chain, values: Values) -> Bound:
    roundings = input_roundings(system.model) + chain.roundings(careful=True)
    for_one = functools.partial(bound.from_residual, roundings=roundings, norm=system.norm)
    over_gammas = jax.vmap(for_one, in_axes=(1, 1, 0, 0))
    over_policies = jax.vmap(over_gammas, in_axes=(1, 1, 0, 0))
    residual = _residual(system, chain, values)
    # XLA's maximum can drop a NaN, but not an infinity.
    residual = jnp.where(jnp.isnan(residual), jnp.inf, residual)
    return over_policies(residual, values, system.source_size, system.horizon)


def input_roundings(model: Tables) -> int:
    """Those in the tables, in normalising the policy, in r_pi and in the backup itself."""
    return model.roundings + 2 * total_roundings(model.n_actions) + 5


def _goal(
    system: System, tolerance: Tolerance, estimate: Estimate, wanted: Array, round_: Array
) -> Goal:
    """Half of the tolerance, which leaves room for rounding, but no less than rounding allows."""
    _, floor, scale = estimate.bound
    return Goal(
        absolute=jnp.maximum((tolerance.allows(scale) - floor) / 2, floor / 8),
        relative=jnp.maximum(tolerance.rtol / 2, 4 * UNIT_ROUNDOFF * system.horizon),
        horizon=system.horizon,
        steps_left=jnp.where(wanted, tolerance.max_steps - estimate.steps, 0),
        round=round_,
        norm=system.norm,
    )


def _is_at_floor(of: Bound, tolerance: Tolerance) -> Array:
    return (
        (of.floor > tolerance.allows(of.scale))
        & (of.error <= 3 * of.floor)
        & jnp.isfinite(of.error)
    )


def _from_zero(system: System) -> Estimate:
    zeros = jnp.zeros_like(system.horizon)
    unknown = Bound(zeros + jnp.inf, zeros, system.source_size)
    return Estimate(jnp.zeros((len(system.source), *zeros.shape)), unknown, zeros.astype(jnp.int32))


def _warm(system: System, solver: Solver, start: Values, zero: Estimate) -> Estimate:
    start = jnp.where(system.model.live[:, None, None] & jnp.isfinite(start), start, 0)
    # No value lies further from 0 than this, so a wild guess costs nothing.
    limit = system.source_size * system.horizon
    start = jnp.clip(start, -limit, limit)
    chain = solver.form.build(system.model, system.policy)
    return Estimate(start, _measure(system, chain, start), zero.steps)


def _open_with_sweeps(
    system: System, sweeps: Sweeps, tolerance: Tolerance, zero: Estimate
) -> Estimate:
    """From zero, all gammas share each sweep, and checking each would cost as much again."""
    chain = sweeps.form.build(system.model, system.policy)
    goal = _goal(system, tolerance, zero, system.wanted, jnp.array(0))
    add_up = sweeps.sum_series if system.source.shape[2] == 1 else sweeps.sum_multiples
    series = add_up(chain, system.gammas, system.source, goal)
    roundings = input_roundings(system.model) + chain.roundings()
    proven = bound.from_series(
        series, system.source_size, system.horizon, roundings=roundings, norm=system.norm
    )
    return Estimate(series.values, proven, series.steps)
