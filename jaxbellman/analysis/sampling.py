"""Sampled estimates to set beside the exact values: Monte Carlo and TD(0)."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxbellman import inputs
from jaxbellman.errors import ConvergenceError, InvalidInputError
from jaxbellman.model import arguments
from jaxbellman.model.mdp import MDP, tables_of
from jaxbellman.model.policy import is_valid, read_policy
from jaxbellman.model.structure import Step, Structure
from jaxbellman.numerics import float64, memory
from jaxbellman.numerics.arrays import AnyArray, pytree, take
from jaxbellman.numerics.choosing import Chooser
from jaxbellman.operators import backup

_NEGLIGIBLE_WEIGHT = 1e-6
_MEMBERS_AT_ONCE = 1 << 20
_STEPS_AT_ONCE = 32


@pytree
class MonteCarlo:
    values: Float[AnyArray, "*B_G S"]
    standard_error: Float[AnyArray, "*B_G S"]
    variance: Float[AnyArray, "*B_G S"]  # of one episode's return
    expected_return: Float[AnyArray, "*B_G"]


@pytree
class TemporalDifference:
    values: Float[AnyArray, "*B_G S"]
    expected_return: Float[AnyArray, "*B_G"]


Sampler = Callable[[Array, Array], Step]  # from a key and states; `done` at terminal states too


def monte_carlo(
    mdp: MDP,
    policy: Any,
    gamma: Any,
    key: Any,
    *,
    n_episodes: int = 1000,
    max_steps: int = 1_000_000,
) -> MonteCarlo:
    """The mean return of `n_episodes` episodes from each state. All gammas share the episodes.

    An episode is followed until it ends or gamma^t is below 1e-6. One that needs more than
    `max_steps` raises `ConvergenceError`, or gives NaN under tracing.
    """
    counts = (
        arguments.count("n_episodes", n_episodes, least=2),
        arguments.count("max_steps", max_steps),
    )
    result = _estimate(_monte_carlo, mdp, policy, gamma, key, counts, width=counts[0])
    if not float64.is_traced(result) and np.isnan(result.values).any():
        raise ConvergenceError(
            f"Some episodes had not ended after max_steps={max_steps:,} steps.", result
        )
    return result


def td0(
    mdp: MDP,
    policy: Any,
    gamma: Any,
    key: Any,
    *,
    n_steps: int = 10_000,
    step_size: float | None = None,
) -> TemporalDifference:
    """Synchronous TD(0) from zero: in each step, every state learns from one sampled transition.

    By default step k has the size k^-0.6, and the last half of the iterates are averaged. With a
    constant `step_size`, the result is the last iterate.
    """
    if step_size is not None and not 0 < step_size <= 1:
        raise InvalidInputError(f"step_size is {step_size}; it must be above 0 and at most 1")
    n_steps = arguments.count("n_steps", n_steps)
    block = max(
        1, min(n_steps, _STEPS_AT_ONCE, _MEMBERS_AT_ONCE // 8 // inputs.model(mdp).n_states)
    )
    return _estimate(_td0, mdp, policy, gamma, key, (n_steps, step_size, block), width=block)


def _monte_carlo(
    sample: Sampler, live: Array, gammas: Array, key: Array, n_episodes: int, max_steps: int
) -> tuple[Array, ...]:
    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        time, states, running, weights, returns = state
        next_states, rewards, ended = sample(jax.random.fold_in(key, time), states)
        returns += weights[:, None, None] * jnp.where(running, rewards, 0)
        return time + 1, next_states, running & ~ended, weights * gammas, returns

    def unfinished(state: tuple[Array, ...]) -> Array:
        time, _, running, weights, _ = state
        return (time < max_steps) & running.any() & (weights > _NEGLIGIBLE_WEIGHT).any()

    states = jnp.broadcast_to(
        jnp.arange(len(live), dtype=jnp.int32)[:, None], (len(live), n_episodes)
    )
    start = (
        jnp.array(0),
        states,
        live[states],
        jnp.ones_like(gammas),
        jnp.zeros((len(gammas), *states.shape)),
    )
    _, _, running, weights, returns = jax.lax.while_loop(unfinished, step, start)
    returns = jnp.where(running & (weights > _NEGLIGIBLE_WEIGHT)[:, None, None], jnp.nan, returns)
    variance = returns.var(axis=-1, ddof=1)
    return returns.mean(axis=-1), jnp.sqrt(variance / n_episodes), variance


def _td0(
    sample: Sampler,
    live: Array,
    gammas: Array,
    key: Array,
    n_steps: int,
    step_size: float | None,
    block: int,
) -> tuple[Array, ...]:
    n_averaged = 1 if step_size else (n_steps + 1) // 2

    def learn(state: tuple[Array, Array], now: tuple[Array, Step]) -> tuple[Any, None]:
        (values, mean), (time, (next_states, rewards, ended)) = state, now
        target = backup(rewards, gammas[:, None], jnp.where(ended, 0, values[:, next_states]))
        values += (step_size or (time + 1.0) ** -0.6) * jnp.where(live, target - values, 0)
        counts = (time >= n_steps - n_averaged) & (time < n_steps)
        return (values, mean + jnp.where(counts, values / n_averaged, 0)), None

    def learn_block(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        # Samples do not depend on the values, and many from one state share its rows in the cache.
        times = index * block + jnp.arange(block)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, times)
        steps = jax.vmap(sample, (0, None))(keys, jnp.arange(len(live)))
        return jax.lax.scan(learn, state, (times, steps))[0]

    zeros = jnp.zeros((len(gammas), len(live)))
    return (jax.lax.fori_loop(0, -(-n_steps // block), learn_block, (zeros, zeros))[1],)


_RESULTS = {_monte_carlo: MonteCarlo, _td0: TemporalDifference}


def _estimate(
    estimator: Any, mdp: MDP, policy: Any, gamma: Any, key: Any, counts: tuple[Any, ...], width: int
) -> Any:
    policy, shape = inputs.policies(mdp, policy)
    inputs.check_policies(mdp, policy)
    gamma = inputs.gammas(gamma)
    memory.require(
        8 * mdp.n_states * (width * (2 * gamma.size + 8) + 3 * math.prod(shape) * gamma.size),
        "Sampling from every state",
        "Use fewer episodes.",
    )
    if 0 in (*shape, *gamma.shape) or mdp.terminal.all():  # nothing to sample
        result, zeros = _RESULTS[estimator], np.zeros((*shape, *gamma.shape, mdp.n_states))
        return result(*[zeros] * (len(dataclasses.fields(result)) - 1), zeros.sum(axis=-1))
    key = jax.random.key(key) if isinstance(key, int) else key
    return float64.call(
        _for_all,
        mdp.operand,
        mdp.reward_operand,
        policy,
        gamma,
        key,
        structure=mdp.structure,
        estimator=estimator,
        counts=counts,
        width=width,
    )


def _for_all(
    operand: Any,
    rewards: Array,
    policy: Array,
    gamma: Array,
    key: Array,
    *,
    structure: Structure,
    estimator: Any,
    counts: tuple[Any, ...],
    width: int,
) -> Any:
    model, shape = tables_of(operand), inputs.batch_shape(policy)
    gammas, sample_outcome = gamma.astype(float).ravel(), structure.sampler(model, rewards)

    def for_policy(given: tuple[Array, Array]) -> tuple[Array, ...]:
        raw, key = given
        policy, defect = read_policy(model, raw)
        chooser = Chooser.of(policy.probabilities.ravel(), np.full(model.n_states, model.n_actions))

        def sample(key: Array, states: Array) -> Step:
            chances = jax.random.uniform(key, (2, *states.shape), jnp.float64)
            actions = chooser.choose(states, chances[0]) - states * model.n_actions
            step = sample_outcome(states, actions, chances[1])
            return step._replace(done=step.done | ~take(model.live, step.next_state))

        valid = model.valid & is_valid(defect, raw) & (gammas >= 0) & (gammas <= 1)
        parts = estimator(sample, model.live, jnp.where(valid, gammas, 0), key, *counts)
        return tuple(jnp.where(valid[:, None], part, jnp.nan) for part in parts)

    policies = inputs.flat_batch(policy)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(len(policies), dtype=jnp.uint32))
    at_once = max(1, _MEMBERS_AT_ONCE // (model.n_states * (width * len(gammas) + model.n_actions)))
    parts = [
        part.reshape(*shape, *gamma.shape, -1)
        for part in jax.lax.map(for_policy, (policies, keys), batch_size=at_once)
    ]
    return _RESULTS[estimator](*parts, parts[0] @ model.initial)
