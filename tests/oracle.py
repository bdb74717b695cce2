"""Answers found without the library: in NumPy, and in exact rational arithmetic."""

from fractions import Fraction

import numpy as np

import jaxbellman as jb

METHODS = ["sweeps", "elimination", "lu", "sparse_lu", "doubling"]


def random_arrays(n_states, n_actions, n_successors=None, seed=0):
    """P[s, a, s'] and R[s, a]. A ring is mixed in, so that every state reaches every other."""
    rng = np.random.default_rng(seed)
    transitions = rng.random((n_states, n_actions, n_states))
    if n_successors:
        transitions *= transitions >= np.sort(transitions)[..., -n_successors, None]
    transitions += 0.1 * np.roll(np.eye(n_states), 1, axis=1)[:, None]
    return transitions / transitions.sum(-1, keepdims=True), rng.normal(size=(n_states, n_actions))


def random_policies(shape, n_states, n_actions, seed=0):
    return np.random.default_rng(seed).dirichlet(np.ones(n_actions), (*shape, n_states))


def arrays_of(mdp):
    """P without the transitions that end, and expected rewards."""
    state, action, next_state, probability, reward, done = mdp.transitions()
    transitions = np.zeros((mdp.n_states, mdp.n_actions, mdp.n_states))
    rewards = np.zeros((mdp.n_states, mdp.n_actions))
    np.add.at(transitions, (state, action, next_state), probability * ~done)
    np.add.at(rewards, (state, action), probability * reward)
    return transitions, rewards


def chain_of(transitions, rewards, policy):
    policy = np.asarray(policy)
    if policy.dtype.kind in "iu":
        policy = np.eye(rewards.shape[1])[policy]
    return np.einsum("...sa,sat->...st", policy, transitions), (policy * rewards).sum(-1)


def values(transitions, rewards, policy, gamma):
    chain, reward = chain_of(transitions, rewards, policy)
    gamma = np.asarray(gamma)
    identity = np.eye(len(rewards))
    solved = [np.linalg.solve(identity - g * chain, reward[..., None])[..., 0] for g in gamma.flat]
    return np.stack(solved, axis=-2).reshape(*reward.shape[:-1], *gamma.shape, -1)


def assert_certified(result, expected, oracle_error=1e-11):
    """Converged, and within its own bound of the oracle."""
    assert np.all(result.converged)
    assert result.values.shape == expected.shape
    errors = np.abs(np.asarray(result.values, np.float64) - expected).max(-1)
    assert np.all(
        errors <= np.asarray(result.error_bound) + oracle_error * np.abs(expected).max(-1)
    )


exact = np.vectorize(Fraction, [object])


def exact_inverse(transitions, policy, gamma, ending=0.0):
    """For one policy and gamma, with every row normalised exactly. `ending` is mass that ends."""
    transitions, policy, n = exact(transitions), exact(policy), len(policy)
    transitions /= (transitions.sum(-1) + exact(ending))[..., None]
    policy /= policy.sum(-1, keepdims=True)
    system = np.eye(n, dtype=int) - Fraction(gamma) * (policy[..., None] * transitions).sum(1)
    rows = np.column_stack([system, exact(np.eye(n))])
    for pivot in range(n):
        rows[pivot] /= rows[pivot, pivot]
        for other in range(n):
            if other != pivot and rows[other, pivot]:
                rows[other] -= rows[other, pivot] * rows[pivot]
    return rows[:, n:]


def exact_values(transitions, rewards, policy, gamma, ending=0.0):
    paid = (exact(policy) * exact(rewards)).sum(-1) / exact(policy).sum(-1)
    return exact_inverse(transitions, policy, gamma, ending) @ paid


def exact_error(computed, truths):
    return max(
        abs(Fraction(float(value)) - truth) for value, truth in zip(computed, truths, strict=True)
    )


def in_storage(mdp, storage):
    """The same values from a model in another storage format. A test checks that it is so."""
    state, action, next_state, probability, reward, _ = mdp.transitions()
    options = {"terminal": mdp.terminal, "initial": mdp.initial, "n_states": mdp.n_states}
    if storage == "padded":
        return mdp
    if storage == "ragged":  # the first outcome becomes 2048 equal ones
        repeats = np.where(np.arange(len(state)) == 0, 2048, 1)
        columns = (state, action, next_state, probability / repeats, reward)
        return jb.MDP.from_transitions(
            *(np.repeat(column, repeats) for column in columns), **options
        )
    transitions, rewards = arrays_of(mdp)
    return jb.MDP.from_dense(
        transitions + 1e-300, rewards, terminal=mdp.terminal, available=mdp.available
    )
