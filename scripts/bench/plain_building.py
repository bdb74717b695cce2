"""The obvious NumPy or SciPy way to check and normalise a model, and to make policies.

A model here is its own float64 copy of P, as [S, A, S] or CSR [S*A, S], and its expected rewards.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

Model = tuple[Any, np.ndarray]


def require(*conditions: Any) -> None:
    if not all(condition.all() for condition in conditions):
        raise ValueError("bad input")


def in_range(indices: np.ndarray, limit: int) -> np.ndarray:
    return (indices >= 0) & (indices < limit)


def normalised(weights: np.ndarray, rewards: np.ndarray) -> Model:
    """From probabilities [S, A, K], and rewards [S, A] or like them."""
    sums = weights.sum(axis=2, dtype=float)
    require(weights >= 0, abs(sums - 1) <= 1e-5, np.isfinite(rewards))
    weights = np.divide(weights, sums[..., None], order="C")
    return weights, (weights * rewards).sum(axis=2) if rewards.ndim == 3 else rewards.astype(float)


def from_mostly_zeros(transitions: np.ndarray, rewards: np.ndarray) -> Model:
    return from_sparse(transitions.reshape(-1, len(transitions)), rewards)


def from_successors(successors: np.ndarray, weights: np.ndarray, rewards: np.ndarray) -> Model:
    n_states, _, width = successors.shape
    require(in_range(successors, n_states))
    weights, expected = normalised(weights, rewards)
    starts = np.arange(0, weights.size + 1, width, dtype=np.int32)
    entries = weights.ravel(), successors.astype(np.int32).ravel(), starts
    return scipy.sparse.csr_array(entries, (expected.size, n_states)), expected


def from_sparse(transitions: Any, rewards: np.ndarray) -> Model:
    return _rescaled(scipy.sparse.csr_array(transitions, dtype=float, copy=True), rewards)


def from_blocks(blocks: list[Any], rewards: np.ndarray) -> Model:
    """From a matrix for each action."""
    by_state = np.arange(rewards.size).reshape(len(blocks), -1).T.ravel()
    stacked: Any = scipy.sparse.vstack(blocks, "csr", float)
    return _rescaled(stacked[by_state], rewards)


def from_priced_blocks(blocks: list[Any], prices: list[Any]) -> Model:
    """The same, with a matrix of rewards for each action too."""
    require(*(np.isfinite(price.data) for price in prices))
    pairs = zip(blocks, prices, strict=True)
    expected = [block.multiply(price).sum(axis=1) / block.sum(axis=1) for block, price in pairs]
    return from_blocks(blocks, np.column_stack(expected))


def from_transitions(*columns: np.ndarray) -> Model:
    state, action, next_state, probability, reward = columns
    require(state >= 0, action >= 0, next_state >= 0, probability >= 0, np.isfinite(reward))
    n_states, n_actions = max(state.max(), next_state.max()) + 1, action.max() + 1
    pairs, shape = state * n_actions + action, (n_states * n_actions, n_states)
    matrix = scipy.sparse.csr_array((probability, (pairs, next_state)), shape)
    expected = np.bincount(pairs, probability * reward, shape[0]) / matrix.sum(axis=1)
    return _rescaled(matrix, expected.reshape(n_states, n_actions))


def from_function(step: Callable[..., Any], *sizes: int) -> Model:
    return from_successors(*np.broadcast_arrays(*step(*np.indices(sizes, sparse=True))[:3]))


def _rescaled(matrix: Any, rewards: np.ndarray) -> Model:
    sums = matrix.sum(axis=1)
    require(matrix.data >= 0, abs(sums - 1) <= 1e-5, np.isfinite(rewards))
    matrix.data /= np.repeat(sums, np.diff(matrix.indptr))
    return matrix, rewards.astype(float)


def transitions(matrix: Any, rewards: np.ndarray) -> tuple[np.ndarray, ...]:
    entries: Any = scipy.sparse.coo_array(matrix, copy=True)
    state, action = np.divmod(entries.row, rewards.shape[1])
    return state, action, entries.col, entries.data, rewards[state, action]


def stack(models: list[Model]) -> tuple[np.ndarray, np.ndarray]:
    first = models[0][0]
    for matrix, _ in models[1:]:
        require(matrix.indptr == first.indptr, matrix.indices == first.indices)
    return np.stack([matrix.data for matrix, _ in models]), np.stack([r for _, r in models])


def uniform(available: np.ndarray) -> np.ndarray:
    return available / available.sum(axis=1, keepdims=True)


def one_hot(actions: np.ndarray, n_actions: int) -> np.ndarray:
    require(in_range(actions, n_actions))
    return np.eye(n_actions)[actions]


def epsilon_greedy(available: np.ndarray, q: np.ndarray, epsilon: float) -> np.ndarray:
    require(~np.isnan(q))
    greedy = np.eye(q.shape[-1])[np.where(available, q, -np.inf).argmax(axis=-1)]
    return (1 - epsilon) * greedy + epsilon * uniform(available)


def all_deterministic(available: np.ndarray, count: int) -> np.ndarray:
    return np.column_stack(np.unravel_index(np.arange(count), available.sum(axis=1)))
