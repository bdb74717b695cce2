"""The optimum at gamma = 1, where nothing contracts and ties may hide endless loops.

Policy iteration changes an action only for a strict gain, so its policy attains its values. Where
it finds none, the host looks for what no single change reveals, or else proves that there is none.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxbellman.analysis.optimality import Review
from jaxbellman.evaluation import certify, episodes
from jaxbellman.evaluation.request import Batch, Context, Members
from jaxbellman.model.structure import PairMatrix
from jaxbellman.numerics.arrays import align, any_at_all, constant
from jaxbellman.operators import one_q_values

FIRST_GAMMA = 0.9999  # its optimal policy is where the search starts

_MOST_IMPROVEMENTS = 1000
# In error bounds: a gain that is certain, and one that is very likely, as bounds are generous.
_CERTAIN, _LIKELY = 4.0, 0.125


class _Search(NamedTuple):
    policy: Int[Array, "S"]
    members: Members  # of that policy
    proposed: Int[Array, "S"]
    least_gain: Array


def replace_at_one(
    context: Context, gammas: Array, policies: Int[Array, "G S"], members: Members
) -> tuple[Array, Members]:
    """The optimum with its members at gamma = 1, which hold a first guess, put right."""
    is_one = gammas == 1

    def replace() -> tuple[Array, Members]:
        policy, found = _improve(constant(context), policies[is_one.argmax()])
        if context.options.traced:  # solved once more outside the loop, to be differentiable
            again = episodes.solve_at_one(context, Batch(policy[None], gammas[None]))
            values = found.values + _change(again.values.swapaxes(0, 1))
            found = found._replace(values=values, returns=found.returns + _change(again.returns.T))
        found = found._replace(steps=found.steps + members.steps)
        return jax.tree.map(
            lambda new, old: jnp.where(align(is_one, old), new, old),
            (policy[None], found),
            (policies, members),
        )

    return jax.lax.cond(any_at_all(is_one), replace, lambda: (policies, members))


def _change(array: Array) -> Array:
    """Zero, with the derivative of the array."""
    return jnp.where(jnp.isfinite(array), array - constant(array), 0)


def _improve(context: Context, first: Array) -> tuple[Array, Members]:
    fixed = context.with_tolerance(0.0)

    def step(search: _Search) -> _Search:
        policy = search.proposed
        found = episodes.solve_at_one(fixed, Batch(policy[None], np.ones((1, 1))))
        values, error = found.values[0, 0], found.error[0, 0]
        q = one_q_values(fixed.model, jnp.array(1.0), values)
        q = jnp.where(jnp.isnan(q), -jnp.inf, q)
        gains = q.max(axis=1) - q[jnp.arange(len(q)), policy]
        actions, headroom = jax.lax.cond(
            (gains > search.least_gain * error).any(),
            lambda: (jnp.full(len(q), -1.0), jnp.inf),
            lambda: _review(fixed, values, error),
        )
        # Over a long episode, gains that are too small to be certain may exceed the tolerance.
        adds_up = jnp.isfinite(headroom) & ~context.tolerance.is_met(headroom, found.scale[0, 0])
        least_gain = jnp.where(adds_up, _LIKELY, search.least_gain)
        proposed = jnp.where(gains > least_gain * error, q.argmax(axis=1), policy)
        found = found._replace(
            error=jnp.maximum(found.error, headroom), steps=search.members.steps + 1
        )
        proposed = jnp.where(actions < 0, proposed, actions).astype(jnp.int32)
        return _Search(policy, found, proposed, least_gain)

    def goes_on(search: _Search) -> Array:
        steps = search.members.steps[0, 0]
        return (search.proposed != search.policy).any() & (steps < _MOST_IMPROVEMENTS)

    nothing = Members(jnp.zeros((1, 1, len(first))), *[jnp.zeros((1, 1))] * 6)
    start = _Search(first - 1, nothing, first, jnp.array(_CERTAIN))
    return jax.lax.while_loop(goes_on, step, start)[:2]


def _review(context: Context, values: Array, error: Array) -> tuple[Array, Array]:
    """A better action for each state, or -1; and if there is none, a bound on what is left."""
    model, available = context.model, context.structure.available
    roundings = certify.input_roundings(model)

    def answer(matrix: PairMatrix, *arrays: np.ndarray) -> np.ndarray:
        rewards, magnitudes, values, error = arrays
        review = Review(matrix, available, rewards, magnitudes, roundings)
        actions = review.better_actions(values, float(error))
        return np.append(actions, np.inf if (actions >= 0).any() else review.headroom(values))

    arrays = (model.rewards, model.magnitudes, values, error)
    answers = episodes.ask_host(answer, (model.n_states + 1,), context, *arrays)
    return answers[:-1], answers[-1]
