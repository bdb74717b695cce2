"""Inputs on which other evaluators give wrong answers. Each runs with x64 off and on."""

import tracemalloc

import jax
import numpy as np
import oracle
import pytest
import scipy.sparse

import jaxbellman as jb

pytestmark = pytest.mark.usefixtures("x64")


def one_state(reward):
    return jb.MDP.from_dense([[[1.0]]], [reward])


@pytest.mark.parametrize("method", ["auto", "sweeps"])
@pytest.mark.parametrize(
    ("reward", "gamma", "value"), [(1, 0.999, 1000), (1, 0.9999, 10000), (1e-12, 0.999, 1e-9)]
)
def test_one_state(method, reward, gamma, value):
    result = jb.evaluate(one_state(reward), [0], gamma, method=method)
    assert result.values.dtype == np.float64
    assert float(result.values[0]) == pytest.approx(value, rel=1e-11, abs=0)


@pytest.mark.parametrize("method", ["auto", "sweeps"])
def test_zero_rewards_and_zero_gamma(method):
    transitions, rewards = oracle.random_arrays(4, 2)
    nothing = jb.evaluate(
        jb.MDP.from_dense(transitions, 0 * rewards), [0, 1, 1, 0], 0.9, method=method
    )
    assert np.all(nothing.values == 0)
    assert nothing.error_bound == 0
    myopic = jb.evaluate(jb.MDP.from_dense(transitions, rewards), [0, 1, 1, 0], 0.0, method=method)
    assert np.array_equal(myopic.values, rewards[range(4), [0, 1, 1, 0]])


def test_a_cycle():
    assert float(
        jb.evaluate(jb.problems.cycle(50), np.zeros(50, int), 0.99).values[0]
    ) == pytest.approx(2.531684, abs=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_low_precision_policy_is_renormalised(dtype):
    transitions, rewards = oracle.random_arrays(6, 5)
    policy = jax.nn.softmax(np.random.default_rng(0).normal(size=(6, 5)).astype("float32")).astype(
        dtype
    )
    exact = np.asarray(policy, np.float64)
    expected = oracle.values(transitions, rewards + 3, exact / exact.sum(-1, keepdims=True), 0.9999)
    oracle.assert_certified(
        jb.evaluate(jb.MDP.from_dense(transitions, rewards + 3), policy, 0.9999), expected
    )


def test_three_thirds_written_short():
    transitions, rewards = np.full((3, 1, 3), 0.333), np.array([0.2, 0.4, 0.9])
    with pytest.raises(jb.InvalidInputError, match=r"state 0, action 0 sum to 0\.999,"):
        jb.MDP.from_dense(transitions, rewards)
    result = jb.evaluate(jb.MDP.from_dense(transitions, rewards, normalize=True), [0, 0, 0], 0.9999)
    oracle.assert_certified(result, rewards + 0.9999 * 0.5 / (1 - 0.9999))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0.9, 0.9], r"state 1, action 0 sum to 1\.8"),
        ([1.5, -0.5], r"state 1, action 0, next state 1 is -0\.5"),
        ([np.nan, 1], "state 1, action 0, next state 0 is nan"),
        ([np.inf, 1], "state 1, action 0, next state 0 is inf"),
        ([0, 0], "state 1, action 0 sum to 0"),
    ],
)
def test_rows_that_are_not_distributions(row, message):
    with pytest.raises(jb.InvalidInputError, match=message):
        jb.MDP.from_dense([[[1, 0]], [row]], [0, 1])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0.9, 0.9], r"policy\[1, 2\] in state 1 sum to 1\.8"),
        ([1.5, -0.5], r"policy\[1, 2\] has probability -0\.5 for state 1, action 1"),
        ([np.nan, 1], r"policy\[1, 2\] has probability nan for state 1, action 0"),
        ([np.inf, 0], r"policy\[1, 2\] in state 1 sum to inf"),
    ],
)
def test_policies_that_are_not_distributions(row, message):
    policies = np.full((2, 3, 3, 2), 0.5)
    policies[1, 2, 1] = row
    with pytest.raises(jb.InvalidInputError, match=message):
        jb.evaluate(jb.MDP.from_dense(*oracle.random_arrays(3, 2)), policies, 0.9)


@pytest.mark.parametrize("gamma", [1.01, -0.1, np.nan, np.inf])
def test_gamma_out_of_range(gamma):
    with pytest.raises(jb.InvalidInputError, match=rf"gamma\[1\] is {gamma}"):
        jb.evaluate(one_state(1), [0], [0.5, gamma])


def test_a_reward_of_minus_infinity_marks_an_unavailable_action():
    mdp = jb.MDP.from_dense([[[1.0], [1.0]]], [[1, -np.inf]])
    assert float(jb.evaluate(mdp, [[1.0, 0.0]], 0.9).values[0]) == pytest.approx(10)
    for policy in ([[0.5, 0.5]], [[1, 1e-30]], [1]):
        with pytest.raises(jb.InvalidInputError, match="unavailable"):
            jb.evaluate(mdp, policy, 0.9)


@pytest.mark.parametrize("index", [2, -1, 2**32, 2**32 + 1, 2**63, 2**70])
def test_indices_out_of_range(index):
    mdp = jb.MDP.from_dense(*oracle.random_arrays(3, 2))
    policy = np.array([0, index, 1], np.uint64 if index == 2**63 else None)
    with pytest.raises(jb.InvalidInputError, match=f"action {index} in state 1|at most 64 bits"):
        jb.evaluate(mdp, policy, 0.9)
    with pytest.raises(jb.InvalidInputError, match=r"successors\[1, 0, 0\] is|at most 64 bits"):
        jb.MDP.from_successors([[[0]], [[index]]], np.ones((2, 1, 1)), [0, 1])
    with pytest.raises(jb.InvalidInputError, match=r"next_state\[1\] is|at most 64 bits"):
        jb.MDP.from_transitions([0, 1], [0, 0], [0, index], [1, 1], [0, 0], n_states=2)


def test_an_integer_one_hot_policy_is_ambiguous_when_states_equal_actions():
    mdp = jb.MDP.from_dense(*oracle.random_arrays(3, 3))
    with pytest.raises(jb.InvalidInputError, match=r"ambiguous.*astype\(float\).*one_hot"):
        jb.evaluate(mdp, np.eye(3, dtype=int), 0.9)
    traced = jax.jit(lambda policy: jb.evaluate(mdp, policy, 0.9))(np.eye(3, dtype=int))
    assert np.all(traced.status == jb.Status.INVALID_POLICY)
    assert jb.evaluate(mdp, [[0, 1, 2]] * 3, 0.9).values.shape == (3, 3)


def test_a_policy_is_ignored_at_terminal_states():
    mdp = jb.MDP.from_dense(
        [[[0, 1]] * 3, [[np.nan, 7]] * 3], [[2, 4, 6], [np.nan] * 3], terminal=[1]
    )
    for policy in ([[0.5, 0.5, 0], [0, 0, 0]], [[0.5, 0.5, 0], [np.nan, -1, 9]]):
        assert list(jb.evaluate(mdp, policy, 0.9).values) == [3, 0]
    assert list(jb.evaluate(mdp, [1, -1], 0.9).values) == [4, 0]


def test_a_sparse_model_is_never_made_dense():
    n = 100_000
    ring = scipy.sparse.csr_array((np.ones(n), (np.arange(n), (np.arange(n) + 1) % n)))
    tracemalloc.start()
    mdp = jb.MDP.from_sparse([ring, ring.T], np.ones(n))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300 * 2 * n
    oracle.assert_certified(jb.evaluate(mdp, np.zeros(n, int), 0.9), np.full(n, 10.0))
