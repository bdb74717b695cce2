"""Models from the arrays that users of other tools hold."""

from typing import Any, Unpack

import numpy as np
import scipy.sparse

from jaxbellman.errors import InvalidInputError
from jaxbellman.model import arguments, matrices
from jaxbellman.model.mdp import MDP
from jaxbellman.model.options import MOST_ENTRIES, Options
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
    Q = matrices.matrix("Q", Q)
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
    transitions, reward = matrices.unboxed(transitions), matrices.unboxed(reward)
    if not matrices.are_matrices("transitions", transitions):
        raise InvalidInputError("transitions must be an array [A, S, S], or A matrices [S, S]")
    reward = reward.toarray() if scipy.sparse.issparse(reward) else reward
    blocks = [*transitions, *(reward if matrices.are_matrices("reward", reward) else ())]
    if any(map(scipy.sparse.issparse, blocks)):
        return MDP.from_sparse(transitions, reward, **options)
    return MDP.from_dense(transitions, reward, layout="ass", **options)
