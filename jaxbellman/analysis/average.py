"""The average reward per step, and the bias, for any chain: periodic and multichain ones too.

Cut at one reference state of each closed class, the chain ends for sure, so the evaluator's own
solves at gamma = 1 apply. A class's gain is the reward of one round trip over its length.
Where all chains mix fast, `mixing` is quicker.
"""

import functools
import math
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxbellman import inputs
from jaxbellman.analysis import mixing
from jaxbellman.errors import ConvergenceError
from jaxbellman.evaluation import backups, call, certify, episodes, linear, tiles
from jaxbellman.evaluation.classes import Classes
from jaxbellman.evaluation.request import Batch, Context
from jaxbellman.evaluation.result import Status
from jaxbellman.evaluation.settings import Keywords, Settings
from jaxbellman.model.mdp import MDP
from jaxbellman.numerics.arrays import (
    UNIT_ROUNDOFF,
    AnyArray,
    any_at_all,
    constant,
    largest,
    pytree,
)
from jaxbellman.numerics.batching import with_batch_shape


@pytree
class AverageReward:
    gain: Float[AnyArray, "*B S"]  # the long-run reward per step
    bias: Float[AnyArray, "*B S"]  # the total of reward minus gain, with a long-run mean of 0
    error_bound: Float[AnyArray, "*B"]  # on the gain
    bias_error_bound: Float[AnyArray, "*B"]
    converged: Bool[AnyArray, "*B"]


class _Bounded(NamedTuple):
    values: Float[Array, "B S"]
    error: Float[Array, "B"]


def average_reward(mdp: MDP, policy: Any, **options: Unpack[Keywords]) -> AverageReward:
    """Gain and bias. The tolerance is on the gain, relative to the largest expected reward."""
    settings = Settings(**options)
    policy, shape = inputs.policies(mdp, policy)
    inputs.check_policies(mdp, policy)
    how = settings.options(mdp, np.ones(()), policy)
    if 0 in shape:
        values, bounds = np.zeros((*shape, mdp.n_states)), np.zeros(shape)
        return AverageReward(values, values, bounds, bounds, bounds > 0)
    arguments = (mdp, settings.tolerance(), how, policy)
    may_mix = how.method in ("auto", "sweeps") and not mdp.structure.can_end
    if how.traced:
        return call.compiled(_by_either if may_mix else _by_round_trips, *arguments)
    if may_mix and np.all((result := call.compiled(_by_mixing, *arguments)).converged):
        return result
    result = call.compiled(_by_round_trips, *arguments)
    if how.throw and not np.all(result.converged):
        raise ConvergenceError(
            f"{np.sum(~result.converged):,} of {math.prod(shape):,} policies missed their "
            f"tolerance: the largest bound on a gain is {np.max(result.error_bound):.1e}. Their "
            "chains take too long to return to a state. throw=False, or this error's .result, "
            "gives the best values.",
            result,
        )
    return result


@jax.custom_jvp
def _by_either(context: Context, policy: Array) -> AverageReward:
    mixed = _by_mixing(context, policy)
    fallback = functools.partial(_by_round_trips, context, policy)
    return jax.lax.cond(any_at_all(~mixed.converged), fallback, lambda: mixed)


@_by_either.defjvp
def _differentiate(primals: Any, tangents: Any) -> tuple[AverageReward, AverageReward]:
    """Round trips are linear solves, which have derivatives."""
    return jax.jvp(_by_round_trips, primals, tangents)


def _by_mixing(context: Context, policy: Array) -> AverageReward:
    found = mixing.averages(context, inputs.flat_batch(policy))
    gain = _Bounded(jnp.broadcast_to(found.gain[:, None], found.bias.shape), found.gain_error)
    bias = _Bounded(found.bias, found.bias_error)
    return _result(context, policy, gain, bias, found.reward_size, jnp.isfinite(bias.error))


def _by_round_trips(context: Context, policy: Array) -> AverageReward:
    # Errors pass through several solves, so each goes as far as float64 allows.
    exact = context.with_tolerance(0.0).with_options(throw=False)
    policies = inputs.flat_batch(policy)
    ones = jnp.ones((len(policies), 1))
    is_reference = _references(context, policies)
    horizons, lengths = episodes.bound_lengths(context, policies, ~is_reference)
    roundings = (
        certify.input_roundings(context.model)
        + context.model.storage.roundings(careful=False)
        + context.model.n_actions
    )

    def until_reference(sources: Array) -> _Bounded:
        """The total of `sources` up to and including the first reference state."""
        solved = linear.solve(
            exact, Batch(policies, ones, sources[:, None], None, ~is_reference, horizons)
        )
        return _Bounded(solved.values[:, 0], solved.error[:, 0])

    def one_step(rewards: Array, later: Array) -> _Bounded:
        """rewards + P later, with its rounding."""
        batch = Batch(policies, ones, rewards[:, None], horizons=horizons)
        rounding = roundings * UNIT_ROUNDOFF * (_size(later) + _size(rewards))
        return _Bounded(backups.of_batch(context, batch, later[:, None])[:, 0], rounding)

    def round_trip(rewards: Array) -> _Bounded:
        """From each reference state back to it."""
        before = until_reference(jnp.where(is_reference, 0, rewards))
        trip = one_step(rewards, before.values)
        return _Bounded(trip.values, trip.error + before.error)

    periods = round_trip(jnp.ones(is_reference.shape))

    def long_run_mean(rewards: Array) -> tuple[_Bounded, Array]:
        """The means, bounded as a mixture of the classes' own, and the error in those."""
        trips = round_trip(rewards)
        ratios = jnp.where(is_reference, trips.values / periods.values, 0)
        shortest = constant(jnp.where(is_reference, periods.values, jnp.inf).min(axis=1))
        shortest = jnp.maximum(shortest - periods.error, 1)
        return until_reference(ratios), (trips.error + _size(ratios) * periods.error) / shortest

    rewards = tiles.policy_rewards(context.model, policies)
    size = constant(tiles.policy_rewards(context.model, policies, magnitudes=True).max(axis=1))
    gain, _ = long_run_mean(rewards)
    relative = until_reference(jnp.where(is_reference, 0, rewards - gain.values))
    # The long-run mean of r - g + P h - h is that of r - g, whatever h is.
    backed_up = one_step(rewards - gain.values, relative.values)
    residual = _size(backed_up.values - relative.values) + backed_up.error
    gain = _Bounded(gain.values, residual + 2 * gain.error + roundings * UNIT_ROUNDOFF * size)
    offset, offset_error = long_run_mean(relative.values)
    bias_error = 2 * (relative.error + horizons * gain.error) + offset.error + offset_error
    bias = _Bounded(relative.values - offset.values, bias_error)

    return _result(context, policy, gain, bias, size, lengths.status[:, 0] < Status.INVALID_MODEL)


def _result(
    context: Context, policy: Array, gain: _Bounded, bias: _Bounded, scale: Array, valid: Array
) -> AverageReward:
    options = context.options
    converged = valid & context.tolerance.is_met(gain.error, scale) & jnp.isfinite(bias.error)
    marks = jnp.where(converged if options.throw and options.traced else valid, 1, jnp.nan)[:, None]
    error, bias_error = (
        part.error + 2.0**-23 * (_size(part.values) + part.error) if options.narrow else part.error
        for part in (gain, bias)
    )
    flat = AverageReward(gain.values * marks, bias.values * marks, error, bias_error, converged)
    return with_batch_shape(flat, inputs.batch_shape(policy))


def _size(values: Array) -> Array:
    return largest(jnp.abs(constant(values)).T)


def _references(context: Context, policies: Array) -> Bool[Array, "B S"]:
    """The most visited state of each closed class, since round trips from it are the shortest."""
    n_policies, n_states = policies.shape[:2]
    spread = Batch(
        policies, jnp.full((n_policies, 1), 1 - 0.1 / n_states), jnp.ones((n_policies, 1, n_states))
    )
    rough = context.with_tolerance(1e-3).with_options(transposed=True)
    visits = linear.solve(*constant((rough, spread))).values[:, 0]

    def most_visited(classes: Classes, visits: np.ndarray) -> np.ndarray:
        labels = classes.labels()
        order = np.lexsort((-visits, labels))
        ordered = np.take_along_axis(labels, order, axis=1)
        chosen = np.zeros(labels.shape, bool)
        np.put_along_axis(chosen, order, np.diff(ordered, axis=1, prepend=-1) > 0, axis=1)
        return chosen

    return episodes.ask_classes(most_visited, context, policies, visits) > 0
