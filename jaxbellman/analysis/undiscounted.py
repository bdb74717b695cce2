"""The optimum at gamma = 1, where nothing contracts and ties may hide endless loops.

Policy iteration changes an action only for a strict gain, so its policy attains its values. An
upper bound is any w that no action improves on. Among states that can circle for free, w must be
one number and at least 0; elsewhere it needs a margin beyond rounding, which a small bonus gives.
"""

from typing import Any

import jax
import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from jaxbellman.evaluation import certify
from jaxbellman.evaluation.call import Settings
from jaxbellman.evaluation.evaluate import evaluate
from jaxbellman.evaluation.result import Status
from jaxbellman.model.mdp import MDP
from jaxbellman.numerics import float64
from jaxbellman.numerics.arrays import UNIT_ROUNDOFF
from jaxbellman.operators import q_values

FIRST_GAMMA = 0.9999  # its optimal policy is where the search starts

_MOST_IMPROVEMENTS = 1000
_MOST_BACKUPS = 200_000


def replace_where(is_one: np.ndarray, optimum: Any, mdp: MDP, settings: Settings) -> Any:
    """The optimum with its members at gamma = 1, which hold a first guess, put right."""
    optimum = jax.tree.map(np.array, optimum)
    policy, result, steps = _improve(mdp, optimum.policy[is_one][0], settings)
    values = np.asarray(result.values)
    scale = np.abs(values[np.isfinite(values)]).max(initial=0)
    error = max(float(result.error_bound), _headroom(mdp, values))
    converged = error <= settings.atol + settings.rtol * scale
    optimum.policy[is_one], optimum.values[is_one] = policy, values
    optimum.expected_return[is_one], optimum.error_bound[is_one] = result.expected_return, error
    optimum.converged[is_one] = converged
    optimum.status[is_one] = Status.CONVERGED if converged else Status.PRECISION_LIMIT
    optimum.steps[is_one] += steps
    return jax.device_put(optimum) if float64.enabled() else optimum


def _improve(mdp: MDP, policy: np.ndarray, settings: Settings) -> tuple[np.ndarray, Any, int]:
    states, steps = np.arange(mdp.n_states), 0
    while True:
        result = evaluate(
            mdp,
            policy,
            1,
            method=settings.method,
            rtol=0.0,
            max_steps=settings.max_steps,
            throw=False,
        )
        q = np.nan_to_num(
            np.asarray(q_values(mdp, 1, result.values)), nan=-np.inf, neginf=-np.inf, posinf=np.inf
        )
        better = q.max(axis=1) > q[states, policy] + 4 * float(result.error_bound)
        steps += 1
        if not better.any() or steps == _MOST_IMPROVEMENTS:
            return policy, result, steps
        policy = np.where(better, q.argmax(axis=1), policy).astype(np.int32)


def _headroom(mdp: MDP, values: np.ndarray) -> float:
    """A bound on how far the optimal values lie above these, or infinity if none is found."""
    if not (values > -np.inf).all():
        return np.inf
    n_states, n_actions = mdp.structure.available.shape
    state, action, next_state, probability, reward, done = mdp.transitions()
    pairs, tables = state * n_actions + action, jax.tree.map(np.asarray, mdp.operand)
    steps = scipy.sparse.csr_array(
        (probability[~done], (pairs[~done], next_state[~done])), (n_states * n_actions, n_states)
    )
    finite = np.isfinite(values)
    allowed = mdp.structure.available & finite[:, None]
    if (steps @ ~finite)[allowed.ravel()].any():
        return np.inf
    costless = np.bincount(pairs[done | (reward != 0)], minlength=allowed.size) == 0
    groups, circling = _free_loops(steps, allowed.ravel() & costless)
    leaving = allowed & ~circling.reshape(allowed.shape)
    least = np.where(circling.reshape(allowed.shape).any(axis=1) | ~allowed.any(axis=1), 0, -np.inf)

    def level(candidates: np.ndarray) -> np.ndarray:
        highest = np.full(n_states, -np.inf)
        np.maximum.at(highest, groups, np.maximum(candidates, least))
        return highest[groups]

    values = np.where(finite, values, 0)
    rounding = (certify.input_roundings(tables) + np.diff(steps.indptr).max()) * UNIT_ROUNDOFF
    size = np.abs(values).max()
    slack = rounding * (tables.magnitudes + 2 * size) + np.finfo(float).tiny
    upper = level(values)
    for _ in range(_MOST_BACKUPS):
        q = np.where(
            leaving, tables.rewards + (steps @ upper).reshape(allowed.shape) + slack, -np.inf
        )
        gap = float((upper - values).max())
        if gap > size / 2:
            break
        if (q < upper[:, None]).all():
            return gap
        upper = np.maximum(upper, level((q + 2 * slack).max(axis=1)))
    return np.inf


def _free_loops(steps: Any, circling: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The largest groups of states that the given pairs never leave, and the pairs that stay in."""
    n_states = steps.shape[1]
    entries = steps.tocoo()
    sources = entries.row // (len(circling) // n_states)
    while True:
        used = circling[entries.row]
        graph = scipy.sparse.csr_array(
            (entries.data[used], (sources[used], entries.col[used])), (n_states, n_states)
        )
        _, groups = scipy.sparse.csgraph.connected_components(graph, connection="strong")
        escaping = entries.row[used & (groups[sources] != groups[entries.col])]
        if len(escaping) == 0:
            return groups, circling
        circling[escaping] = False
