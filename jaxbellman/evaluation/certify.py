"""The loop that runs evaluation to tolerance: solvers propose, and the Bellman residual judges."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxbellman.evaluation import bound
from jaxbellman.evaluation.bound import Bound, PerMember
from jaxbellman.evaluation.result import Status
from jaxbellman.model.chains import Chain, Values
from jaxbellman.model.policy import Policy
from jaxbellman.model.tables import Tables
from jaxbellman.numerics.arrays import UNIT_ROUNDOFF, total_roundings
from jaxbellman.operators import backup
from jaxbellman.solvers.base import Goal, Solver
from jaxbellman.solvers.sweeps import Sweeps


class Tolerance(NamedTuple):
    rtol: Array
    atol: Array
    max_steps: Array

    def allows(self, scale: PerMember) -> PerMember:
        return self.atol + self.rtol * scale

    def is_met(self, by: Bound) -> Bool[Array, "B G"]:
        return (by.error <= self.allows(by.scale)) & jnp.isfinite(by.error)


class System(NamedTuple):
    """v = rewards + gamma P_pi v, for a tile of policies and all gammas."""

    model: Tables
    policy: Policy
    gammas: Float[Array, "G"]
    rewards: Float[Array, "S B"]
    reward_size: Float[Array, "B"]  # the largest expected absolute reward
    horizon: PerMember  # bounds the expected discounted length of an episode
    wanted: Bool[Array, "B G"]


class Estimate(NamedTuple):
    values: Values
    bound: Bound
    steps: Int[Array, "B G"]


def solve(
    system: System, solvers: tuple[Solver, ...], tolerance: Tolerance, start: Values | None
) -> tuple[Estimate, Int[Array, "B G"]]:
    """The best estimate that the solvers reach, with its true bound, and each member's status."""
    estimate = _from_zero(system)
    if start is not None:
        estimate = _warm(system, solvers[0], start, estimate)
    elif isinstance(solvers[0], Sweeps):
        estimate = _open_with_sweeps(system, solvers[0], tolerance, estimate)
        solvers = solvers[1:] or solvers
    for solver in solvers:
        estimate = _refine(system, solver, tolerance, estimate)

    out_of_steps = estimate.steps > tolerance.max_steps - solvers[-1].stride
    missed = jnp.where(
        out_of_steps & ~_is_at_floor(estimate.bound, tolerance),
        Status.STEP_LIMIT,
        Status.PRECISION_LIMIT,
    )
    return estimate, jnp.where(tolerance.is_met(estimate.bound), Status.CONVERGED, missed)


def _refine(system: System, solver: Solver, tolerance: Tolerance, estimate: Estimate) -> Estimate:
    """Correct the values by the solution for their residual, until that stops being of use."""

    def correct(state: tuple[Estimate, Array, Array]) -> tuple[Estimate, Array, Array]:
        estimate, unfinished, round_ = state
        # Were the chain the same in every round, XLA would build it even when none is needed.
        policy = jax.tree.map(
            lambda lanes: jnp.where(unfinished.any(axis=1), lanes, 0), system.policy
        )
        chain = solver.form.build(system.model, policy)
        residual = jnp.where(unfinished, _residual(system, chain, estimate.values), 0)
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

    def needs_work(estimate: Estimate) -> Array:
        finished = tolerance.is_met(estimate.bound) | _is_at_floor(estimate.bound, tolerance)
        return system.wanted & ~finished & (estimate.steps <= tolerance.max_steps - solver.stride)

    return jax.lax.while_loop(
        lambda state: state[1].any(), correct, (estimate, needs_work(estimate), jnp.array(0))
    )[0]


def _residual(system: System, chain: Chain, values: Values) -> Values:
    expected = chain.expect(values, careful=True)
    return backup(system.rewards[..., None], system.gammas, expected) - values


def _measure(system: System, chain: Chain, values: Values) -> Bound:
    over_gammas = jax.vmap(bound.from_residual, in_axes=(1, 1, None, 0, None))
    over_policies = jax.vmap(over_gammas, in_axes=(1, 1, 0, 0, None))
    roundings = _input_roundings(system) + chain.roundings(careful=True)
    residual = _residual(system, chain, values)
    return over_policies(residual, values, system.reward_size, system.horizon, roundings)


def _input_roundings(system: System) -> int:
    """Those in the tables, in normalising the policy, in r_pi and in the backup itself."""
    return system.model.roundings + 2 * total_roundings(system.model.n_actions) + 5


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
    )


def _is_at_floor(of: Bound, tolerance: Tolerance) -> Array:
    return (
        (of.floor > tolerance.allows(of.scale))
        & (of.error <= 3 * of.floor)
        & jnp.isfinite(of.error)
    )


def _from_zero(system: System) -> Estimate:
    zeros = jnp.zeros_like(system.horizon)
    unknown = Bound(zeros + jnp.inf, zeros, zeros + system.reward_size[:, None])
    return Estimate(
        jnp.zeros((len(system.rewards), *zeros.shape)), unknown, zeros.astype(jnp.int32)
    )


def _warm(system: System, solver: Solver, start: Values, zero: Estimate) -> Estimate:
    start = jnp.where(system.model.live[:, None, None] & jnp.isfinite(start), start, 0)
    # No value lies further from 0 than this, so a wild guess costs nothing.
    limit = system.reward_size[:, None] * system.horizon
    start = jnp.clip(start, -limit, limit)
    chain = solver.form.build(system.model, system.policy)
    return Estimate(start, _measure(system, chain, start), zero.steps)


def _open_with_sweeps(
    system: System, sweeps: Sweeps, tolerance: Tolerance, zero: Estimate
) -> Estimate:
    """From zero, all gammas share each sweep, and checking each would cost as much again."""
    chain = sweeps.form.build(system.model, system.policy)
    goal = _goal(system, tolerance, zero, system.wanted, jnp.array(0))
    series = sweeps.sum_series(chain, system.gammas, system.rewards[..., None], goal)
    roundings = _input_roundings(system) + chain.roundings()
    proven = bound.from_series(series, system.reward_size[:, None], system.horizon, roundings)
    return Estimate(series.values, proven, series.steps)
