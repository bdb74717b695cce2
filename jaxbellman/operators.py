"""The Bellman operators. Each is written for one policy and gamma, then vmapped and compiled."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxbellman.mapping import with_policies, without_policies
from jaxbellman.model.mdp import MDP
from jaxbellman.model.policy import Policy
from jaxbellman.model.tables import Tables
from jaxbellman.numerics.arrays import AnyArray, any_at_all, total

V = Float[Array, "S"]
Q = Float[Array, "S A"]


def backup(rewards: Array, gamma: Array, expected_next_values: Array) -> Array:
    """v = r + gamma P v."""
    return rewards + gamma * expected_next_values


def one_bellman(model: Tables, policy: Policy, gamma: Array, values: V) -> V:
    """r_pi + gamma P_pi v."""
    chex.assert_shape(values, (model.n_states,))
    expected = _mean(lambda v: policy.average(model.storage.expect(v)), _live(model, values))
    return backup(policy.average(model.rewards), gamma, expected)


def one_q_values(model: Tables, gamma: Array, values: V) -> Q:
    """r + gamma P v, with -inf for unavailable actions so that a maximum passes over them."""
    chex.assert_shape(values, (model.n_states,))

    def from_expected(expected: Q) -> Q:
        return jnp.where(model.allowed, backup(model.rewards, gamma, expected), -jnp.inf)

    return _mean(model.storage.expect, _live(model, values), from_expected)


def _live(model: Tables, values: V) -> V:
    return jnp.where(model.live, values, 0) if model.can_end else values


def _mean(
    average: Callable[[Array], Array], terms: Array, finish: Callable[[Array], Array] = jnp.asarray
) -> Array:
    """An average in which an infinite or NaN term counts only if its probability is above 0.

    `finish` is applied inside the branch, where XLA can do it in the same pass.
    """

    def with_infinities(terms: Array) -> Array:
        up, down = (average(1.0 * ~(sign * terms < jnp.inf)) > 0 for sign in (1, -1))
        finite = average(jnp.where(jnp.isfinite(terms), terms, 0))
        return finish(finite + jnp.where(up, jnp.inf, 0) - jnp.where(down, jnp.inf, 0))

    is_unbounded = any_at_all(~jnp.isfinite(terms.sum()))
    return jax.lax.cond(is_unbounded, with_infinities, lambda terms: finish(average(terms)), terms)


def _bellman_q(model: Tables, policy: Policy, gamma: Array, q: Q) -> Q:
    chex.assert_shape(q, (model.n_states, model.n_actions))
    return one_q_values(model, gamma, _mean(policy.average, jnp.where(model.available, q, 0)))


def _advantage(model: Tables, gamma: Array, values: V) -> Q:
    return one_q_values(model, gamma, values) - _live(model, values)[:, None]


def _bellman_optimal(model: Tables, gamma: Array, values: V) -> V:
    q = one_q_values(model, gamma, values)
    return jnp.where(_has_nan(q), jnp.nan, q.max(axis=1))


def _greedy(model: Tables, gamma: Array, values: V) -> Array:
    q = one_q_values(model, gamma, values)
    return jnp.where(_has_nan(q), -1, q.argmax(axis=1)).astype(jnp.int32)


def _has_nan(q: Q) -> Array:
    return total(jnp.isnan(q).astype(jnp.int32), axis=1) > 0


def bellman(mdp: MDP, policy: Any, gamma: Any, values: Any) -> Float[AnyArray, "*B_G S"]:
    """One backup, r_pi + gamma P_pi v, of values that broadcast to [*B, *G, S]."""
    return with_policies(one_bellman, mdp, policy, gamma, values, "values")


def bellman_q(mdp: MDP, policy: Any, gamma: Any, q: Any) -> Float[AnyArray, "*B_G S A"]:
    """One backup of action values that broadcast to [*B, *G, S, A]."""
    return with_policies(_bellman_q, mdp, policy, gamma, q, "q", per_action=True)


def q_values(mdp: MDP, gamma: Any, values: Any) -> Float[AnyArray, "... S A"]:
    """r + gamma P v for each action: -inf where it is unavailable, and 0 at terminal states.

    `gamma` broadcasts against the leading axes of `values`, so `result.values` goes in as it is.
    """
    return without_policies(one_q_values, mdp, gamma, values)


def advantage(mdp: MDP, gamma: Any, values: Any) -> Float[AnyArray, "... S A"]:
    """q - v."""
    return without_policies(_advantage, mdp, gamma, values)


def bellman_optimal(mdp: MDP, gamma: Any, values: Any) -> Float[AnyArray, "... S"]:
    """One backup under the best action of each state."""
    return without_policies(_bellman_optimal, mdp, gamma, values)


def greedy(mdp: MDP, gamma: Any, values: Any) -> AnyArray:
    """The first action of each state with the largest q, or -1 where q is NaN."""
    return without_policies(_greedy, mdp, gamma, values)
