"""Optimal policies, by policy iteration for all gammas side by side."""

from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxbellman import inputs
from jaxbellman.analysis import undiscounted
from jaxbellman.errors import ConvergenceError
from jaxbellman.evaluation import bound, call, certify, failure, linear
from jaxbellman.evaluation.request import Batch, Context, Members
from jaxbellman.evaluation.result import Status
from jaxbellman.evaluation.settings import Keywords, Settings
from jaxbellman.model.mdp import MDP
from jaxbellman.model.tables import Tables
from jaxbellman.numerics import memory
from jaxbellman.numerics.arrays import (
    UNIT_ROUNDOFF,
    AnyArray,
    align,
    constant,
    largest_magnitude,
    pytree,
)
from jaxbellman.numerics.batching import with_batch_shape
from jaxbellman.operators import backup

_MOST_IMPROVEMENTS = 10_000
_AFFORDABLE_ROUNDINGS = 100_000  # over a whole horizon: they cost 1e-10 of the values
_LOOKAHEAD = 8  # optimal backups before each improvement: they cost less than the solves they save


@pytree
class Optimum:
    policy: Int[AnyArray, "*G S"]  # [*G, horizon, S] for a finite horizon, by time step
    values: Float[AnyArray, "*G S"]
    expected_return: Float[AnyArray, "*G"]
    error_bound: Float[AnyArray, "*G"]  # from both the optimal values and those of `policy`
    converged: Bool[AnyArray, "*G"]
    status: Int[AnyArray, "*G"]
    steps: Int[AnyArray, "*G"]  # policies evaluated, or time steps


def optimize(
    mdp: MDP, gamma: Any, *, horizon: int | None = None, **options: Unpack[Keywords]
) -> Optimum:
    """An optimal deterministic policy for each gamma, with its values and a bound."""
    settings, gamma = Settings(**options), inputs.gammas(gamma)
    n_states = inputs.model(mdp).n_states
    how = settings.options(mdp, gamma, horizon=horizon)
    memory.require(
        8 * gamma.size * (how.horizon or 0) * n_states,
        "A policy for each time step",
        "Use fewer gammas.",
    )
    if gamma.size == 0:
        policy = np.zeros((0, *([] if horizon is None else [horizon]), n_states), np.int32)
        none, counts = np.zeros(0), np.zeros(0, np.int32)
        empty = Optimum(policy, np.zeros((0, n_states)), none, none, none > 0, counts, counts)
        return with_batch_shape(empty, gamma.shape)
    result = call.compiled(_optimize, mdp, settings.tolerance(), how, gamma)
    if how.throw and not how.traced and not np.all(result.converged):
        missed = ~np.asarray(result.converged)
        raise ConvergenceError(
            f"The optimum could not be certified at {missed.sum():,} of {missed.size:,} gammas, "
            f"first at {gamma[missed][0]}; the largest bound is {np.max(result.error_bound):.1e}. "
            "throw=False, or this error's .result, gives the best policies found.",
            result,
        )
    return result


def _optimize(context: Context, gamma: Array) -> Optimum:
    options, gammas = context.options, gamma.astype(float).ravel()
    if options.horizon is not None:
        policy, members = _induct_backward(context, gammas, options.horizon)
    elif options.near_one:
        guesses = _iterate_policies(
            context, jnp.where(gammas == 1, undiscounted.FIRST_GAMMA, gammas)
        )
        policy, members = undiscounted.replace_at_one(context, gammas, *guesses)
    else:
        policy, members = _iterate_policies(context, gammas)
    members = failure.mark(failure.judge(context, members), options)
    values, returns, error, _, _, status, steps = (part[:, 0] for part in members)
    status, steps = status.astype(jnp.int32), steps.astype(jnp.int32)
    flat = Optimum(policy, values, returns, error, status == Status.CONVERGED, status, steps)
    return with_batch_shape(flat, gamma.shape)


def _q(
    model: Tables, gammas: Array, values: Float[Array, "S G"], careful: bool = False
) -> Float[Array, "S A G"]:
    q = backup(model.rewards[..., None], gammas, model.storage.expect(values, careful))
    return jnp.where(model.allowed[..., None], q, -jnp.inf)


def _slack(model: Tables, values: Float[Array, "S G"], careful: bool) -> Float[Array, "S A G"]:
    """How far each computed q may be from the true one. A large penalty spoils only its own."""
    roundings = certify.input_roundings(model) + model.storage.roundings(careful)
    return roundings * UNIT_ROUNDOFF * (model.magnitudes[..., None] + 2 * largest_magnitude(values))


def _largest(by_pair: Float[Array, "S A G"]) -> Float[Array, "G"]:
    """Over states first: XLA's maximum is slow where few lanes are left."""
    return jax.lax.optimization_barrier(by_pair.max(axis=0)).max(axis=0)


class _Search(NamedTuple):
    policy: Int[Array, "G S"]
    members: Members  # of that policy, with the bound on the distance from the optimum
    proposed: Int[Array, "G S"]
    running: Bool[Array, "G"]
    round: Array


def _iterate_policies(context: Context, gammas: Array) -> tuple[Array, Members]:
    fixed, fixed_gammas = constant((context, gammas))
    model, tolerance = fixed.model, fixed.tolerance
    tight = fixed.with_tolerance(tolerance.rtol / 64, tolerance.atol / 64)

    def improve(values: Array, policy: Array) -> Array:
        values = jax.lax.fori_loop(
            0, _LOOKAHEAD, lambda _, v: _q(model, fixed_gammas, v).max(axis=1), values
        )
        q = _q(model, fixed_gammas, values)
        current = jnp.take_along_axis(q, policy.T[:, None], axis=1)[:, 0]
        # Only a gain beyond rounding changes an action, so ties cannot cycle.
        better = q.max(axis=1) > current + 4 * UNIT_ROUNDOFF * jnp.abs(values)
        return jnp.where(better, q.argmax(axis=1), policy.T).T.astype(jnp.int32)

    def step(search: _Search) -> _Search:
        found = linear.solve(
            tight, Batch(search.proposed, jnp.where(search.running, fixed_gammas, jnp.nan)[:, None])
        )
        values = found.values[:, 0].T
        # No policy gains more than this in a step, so none gains more than this over 1 - gamma.
        q = _q(model, fixed_gammas, values, careful=True)
        gains = q + _slack(model, values, careful=True) - values[:, None]
        headroom = jnp.maximum(_largest(gains), 0) / (1 - fixed_gammas) * bound.SLACK
        found = found._replace(
            error=jnp.maximum(found.error, headroom[:, None]), steps=search.members.steps + 1
        )
        proposed = improve(values, search.proposed)
        rose = (search.round == 0) | ((found.values - search.members.values).sum(axis=(1, 2)) > 0)
        unmet = ~tolerance.is_met(found.error, found.scale) & (found.status < Status.INVALID_MODEL)
        running = search.running & unmet[:, 0] & rose & (proposed != search.proposed).any(axis=1)
        policy, members = jax.tree.map(
            lambda new, old: jnp.where(align(search.running, new), new, old),
            (search.proposed, found),
            (search.policy, search.members),
        )
        return _Search(policy, members, proposed, running, search.round + 1)

    zeros = jnp.zeros((model.n_states, len(gammas)))
    first = improve(zeros, jnp.broadcast_to(model.available.argmax(axis=1), zeros.T.shape))
    nothing = Members(zeros.T[:, None], *[jnp.zeros((len(gammas), 1))] * 6)
    start = _Search(first, nothing, first, jnp.ones(len(gammas), bool), jnp.array(0))
    end = jax.lax.while_loop(
        lambda search: search.running.any() & (search.round < _MOST_IMPROVEMENTS), step, start
    )
    # The optimum changes with the model as the values of the optimal policy do.
    optimal = Batch(end.policy, gammas[:, None])
    return end.policy, linear.attach_derivative(context, optimal, end.members)


def _induct_backward(context: Context, gammas: Array, horizon: int) -> tuple[Array, Members]:
    model = context.model
    careful = horizon * model.storage.roundings(careful=False) > _AFFORDABLE_ROUNDINGS

    def one_step_earlier(later: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        values, error = later
        q = _q(model, gammas, values, careful)
        actions = q.argmax(axis=1)
        best = jnp.take_along_axis(q, actions[:, None], axis=1)[:, 0]
        rounding = constant(_largest(q + _slack(model, values, careful) - best[:, None]))
        error = (constant(gammas) * error + rounding) * (1 + 1e-15)
        return (best, error), actions.T.astype(jnp.int32)

    zeros = jnp.zeros((model.n_states, len(gammas)))
    (values, error), policy = jax.lax.scan(
        one_step_earlier, (zeros, zeros[0]), length=horizon, reverse=True
    )
    scale = constant(largest_magnitude(values))
    status = jnp.select(
        [~model.valid, ~((gammas >= 0) & (gammas <= 1))],
        [Status.INVALID_MODEL, Status.INVALID_GAMMA],
        0,
    )
    steps = jnp.full_like(scale, horizon)
    members = Members(values.T, model.initial @ values, 2 * error, scale, steps, status, steps)
    return policy.swapaxes(0, 1), jax.tree.map(lambda part: part[:, None], members)
