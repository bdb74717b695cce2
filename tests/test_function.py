import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose

import jaxbellman as jb
from jaxbellman.model import function

S, A, K = 50, 2, 3
POLICIES = oracle.random_policies((3,), S, A)
GAMMAS = np.array([0.5, 0.99])


def step(state, action, outcome):
    next_state = (7 * state + 3 * action + outcome**2) % S
    return (
        next_state,
        (outcome + 1) / 6,
        jnp.sin(state + outcome),
        (next_state == 9) & (action == 1),
    )


def numpy_arrays():
    state, action, outcome = np.indices((S, A, K))
    next_state, probability = (7 * state + 3 * action + outcome**2) % S, (outcome + 1) / 6
    transitions = np.zeros((S, A, S))
    np.add.at(
        transitions, (state, action, next_state), probability * ~((next_state == 9) & (action == 1))
    )
    return transitions, (probability * np.sin(state + outcome)).sum(-1)


@pytest.fixture(params=["stored", "computed"])
def build(request, monkeypatch):
    if request.param == "computed":
        monkeypatch.setattr(function, "MOST_STORED", 0)
        monkeypatch.setattr(function, "_OUTCOMES_AT_ONCE", 100)
    return lambda step: jb.MDP.from_function(step, S, A, K)


def test_values_occupancy_control_and_gradients(build):
    mdp = build(step)
    transitions, rewards = numpy_arrays()
    expected = oracle.values(transitions, rewards, POLICIES, GAMMAS)
    oracle.assert_certified(jb.evaluate(mdp, POLICIES, GAMMAS), expected)
    assert_allclose(
        jb.occupancy(mdp, POLICIES, GAMMAS).expected_return, expected.mean(-1), atol=1e-6
    )
    best = jb.optimize(mdp, 0.9).values
    assert_allclose((rewards + 0.9 * transitions @ best).max(-1), best, atol=1e-7)
    slope = jax.grad(lambda gamma: jb.evaluate(mdp, POLICIES[0], gamma).expected_return)(0.5)
    nearby = oracle.values(transitions, rewards, POLICIES[0], [0.5 - 1e-6, 0.5 + 1e-6]).mean(-1)
    assert slope == pytest.approx(np.diff(nearby)[0] / 2e-6, abs=1e-6)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (
            lambda s, a, k: (s + 1, 1 / 3, 0, False),
            r"successors\[49, 0, 0\] is 50|step\(49, 0, 0\)",
        ),
        (
            lambda s, a, k: (s, jnp.where(s == 40, 0.3, 1 / 3), 0, False),
            r"state 40, action 0 sum to 0\.9",
        ),
        (lambda s, a, k: (s, 1 / 3, 0), "four numbers"),
        (lambda s, a, k: (s, 1 / 3, 1 if a else 0, False), "jnp.where"),
    ],
)
def test_refusals(build, wrong, message):
    with pytest.raises(jb.InvalidInputError, match=message):
        build(wrong)


def test_what_needs_a_table_says_so(monkeypatch):
    monkeypatch.setattr(function, "MOST_STORED", 0)
    mdp = jb.MDP.from_function(step, S, A, K)
    for attempt in (
        mdp.transitions,
        lambda: jb.evaluate(mdp, POLICIES, 1),
        lambda: jb.return_variance(mdp, POLICIES, 0.5),
    ):
        with pytest.raises(jb.InvalidInputError, match="never stored"):
            attempt()
