"""Models from the arrays that users of other tools hold."""

from typing import Any, Unpack

import numpy as np
import scipy.sparse

from jaxbellman.errors import InvalidInputError
from jaxbellman.model import arguments
from jaxbellman.model.building import MOST_ENTRIES, Options
from jaxbellman.model.mdp import MDP
from jaxbellman.numerics import memory


def from_quantecon(
    R: Any, Q: Any = None, s_indices: Any = None, a_indices: Any = None, **options: Unpack[Options]
) -> MDP:
    """From a `DiscreteDP`, or from its arguments without beta, in either form.

    The product form is R[s, a] and Q[s, a, s']. The pair form is R[L] and Q[L, s'], which may be
    sparse, with the state and the action of each of the L pairs.
    """
    if Q is None:
        if not hasattr(R, "Q"):
            raise InvalidInputError("Q is missing: pass R and Q, or a DiscreteDP")
        return from_quantecon(R.R, R.Q, R.s_indices, R.a_indices, **options)
    if s_indices is not None and np.ndim(s_indices) == 0:
        raise InvalidInputError(f"s_indices is {s_indices}; beta is not part of the model")
    Q = _matrix("Q", Q)
    if Q.ndim == 3 and s_indices is None and a_indices is None:
        return MDP.from_dense(Q, R, **options)
    if Q.ndim != 2 or s_indices is None or a_indices is None or 0 in Q.shape:
        raise InvalidInputError(
            f"Q has shape {Q.shape}; expected [S, A, S], or [L, S] with s_indices and a_indices"
        )
    n_pairs, n_states = Q.shape
    rewards = arguments.concrete("R", R)
    states = arguments.indices("s_indices", s_indices, n_states)
    actions = arguments.indices("a_indices", a_indices, MOST_ENTRIES)
    for name, column in (("R", rewards), ("s_indices", states), ("a_indices", actions)):
        arguments.require_shape(name, column, (n_pairs,))
    n_actions = int(actions.max()) + 1
    advice = "a_indices must be numbered from 0 without gaps."
    memory.require(16 * n_states * n_actions, f"A model with {n_actions:,} actions", advice)
    pairs = states * np.int64(n_actions) + actions
    if (repeats := np.bincount(pairs)).max() > 1:
        state, action = divmod(repeats.argmax(), n_actions)
        raise InvalidInputError(f"state {state}, action {action} is listed more than once")
    by_pair = np.full((n_states, n_actions), -np.inf)  # a pair that is not listed is unavailable
    by_pair[states, actions] = rewards
    listed: Any = scipy.sparse.coo_array(Q)
    entries = listed.data, (pairs[listed.row], listed.col)
    return MDP.from_sparse(
        scipy.sparse.coo_array(entries, (by_pair.size, n_states)), by_pair, **options
    )


def from_mdptoolbox(transitions: Any, reward: Any, **options: Unpack[Options]) -> MDP:
    """From pymdptoolbox's P[a][s, s'], and its R as [S], [S, A] or R[a][s, s'].

    Each of P and R may be an array, or a sequence of dense or sparse matrices.
    """
    if not _is_matrices(transitions):
        raise InvalidInputError("transitions must be an array [A, S, S], or A matrices [S, S]")
    blocks = [_matrix(f"transitions[{a}]", block) for a, block in enumerate(transitions)]
    if not _is_matrices(reward):
        reward = reward.toarray() if scipy.sparse.issparse(reward) else reward
        if any(map(scipy.sparse.issparse, blocks)):
            return MDP.from_sparse(blocks, reward, **options)
        return MDP.from_dense(blocks, reward, layout="ass", **options)
    if len(reward) != len(blocks):
        raise InvalidInputError(f"reward has {len(reward)} matrices for {len(blocks)} actions")
    n_states = blocks[0].shape[0]
    columns = []
    for action, (block, prices) in enumerate(zip(blocks, reward, strict=True)):
        prices = _matrix(f"reward[{action}]", prices)
        arguments.require_shape(f"transitions[{action}]", block, (n_states, n_states))
        arguments.require_shape(f"reward[{action}]", prices, (n_states, n_states))
        states, next_states, probabilities = _entries(block)
        actions = np.full_like(states, action)
        columns.append((states, actions, next_states, probabilities, prices[states, next_states]))
    state, action, next_state, probability, price = map(np.concatenate, zip(*columns, strict=True))
    return MDP.from_transitions(state, action, next_state, probability, price, **options)


def _matrix(name: str, given: Any) -> Any:
    if scipy.sparse.issparse(given):
        return scipy.sparse.csr_array(given)
    return arguments.concrete(name, given)


def _is_matrices(given: Any) -> bool:
    is_array = getattr(given, "ndim", 0) > 0 and not scipy.sparse.issparse(given)
    is_sequence = is_array or isinstance(given, list | tuple)
    return is_sequence and len(given) > 0 and _matrix("the first matrix", given[0]).ndim == 2


def _entries(matrix: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows, columns and values. An empty row keeps one zero, so that its sum is refused."""
    entries: Any = scipy.sparse.coo_array(matrix)
    (empty,) = np.nonzero(np.bincount(entries.row, minlength=matrix.shape[0]) == 0)
    zeros = np.zeros(len(empty), np.int8)
    return (
        np.append(entries.row, empty),
        np.append(entries.col, zeros),
        np.append(entries.data, zeros),
    )
