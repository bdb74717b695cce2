import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest

import jaxbellman as jb

S, A = 12, 3
ARRAYS = oracle.random_arrays(S, A, 2)
MDP = jb.MDP.from_dense(*ARRAYS)
POLICIES = oracle.random_policies((2, 3), S, A)
GAMMAS = np.array([[0.5, 0.9], [0.99, 0.999]])
EXPECTED = oracle.values(*ARRAYS, POLICIES, GAMMAS)


def test_shapes_and_types(x64):
    result = jb.evaluate(MDP, POLICIES, GAMMAS)
    oracle.assert_certified(result, EXPECTED)
    assert all(leaf.shape[:4] == (2, 3, 2, 2) for leaf in jax.tree.leaves(result))
    assert all(
        isinstance(leaf, jax.Array if x64 else np.ndarray) for leaf in jax.tree.leaves(result)
    )
    assert result.values.dtype == result.error_bound.dtype == np.float64
    single = jb.evaluate(MDP, jnp.asarray(POLICIES[0, 0]), 0.5)
    assert single.expected_return.shape == ()
    assert jb.Status(single.status) is jb.Status.CONVERGED
    assert jb.evaluate(MDP, POLICIES[:0], GAMMAS).values.shape == (0, 3, 2, 2, S)
    assert jb.evaluate(MDP, POLICIES, []).values.shape == (2, 3, 0, S)


def test_no_global_setting_changes():
    script = """
import jax
before = dict(jax.config.values)
import jaxbellman as jb, sys
jb.evaluate(jb.problems.cycle(3), [0, 0, 0], 0.9)
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"matplotlib", "pyarrow", "gymnasium", "cyclopts"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


TRANSFORMS = {
    "jit": lambda f: jax.jit(f),
    "vmap": lambda f: jax.vmap(f),
    "vmap of jit": lambda f: jax.vmap(jax.jit(f)),
    "jit of two vmaps": lambda f: jax.jit(jax.vmap(jax.vmap(f))),
    "scan": lambda f: lambda policies: jax.lax.map(f, policies),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_under_transformations(transform, x64):
    policies = jnp.asarray(POLICIES)
    seen = np.asarray(policies, np.float64)
    result = TRANSFORMS[transform](lambda policy: jb.evaluate(MDP, policy, GAMMAS))(policies)
    assert result.values.dtype == (np.float64 if x64 else np.float32)
    oracle.assert_certified(
        result, oracle.values(*ARRAYS, seen / seen.sum(-1, keepdims=True), GAMMAS)
    )
    assert np.all(result.error_bound <= 1e-7 * np.abs(EXPECTED).max())


@pytest.mark.parametrize("method", oracle.METHODS)
def test_every_method_under_jit_and_vmap(method):
    policies, gammas = POLICIES[0].argmax(-1), np.array([0.5, 0.75, 0.875], np.float32)
    paired = jax.jit(jax.vmap(lambda *args: jb.evaluate(*args, method=method), (None, 0, 0)))
    expected = oracle.values(*ARRAYS, policies, gammas.astype(float))[range(3), range(3)]
    oracle.assert_certified(paired(MDP, policies, gammas), expected)


def test_a_model_built_under_vmap(float64):
    arrays = [oracle.random_arrays(S, A, seed=seed) for seed in range(3)]
    result = jax.vmap(lambda *model: jb.evaluate(jb.MDP.from_dense(*model), POLICIES[0], 0.9))(
        *map(np.stack, zip(*arrays, strict=True))
    )
    oracle.assert_certified(
        result, np.stack([oracle.values(*pair, POLICIES[0], 0.9) for pair in arrays])
    )


def test_stacked_models(x64):
    models = [jb.problems.open_grid(3, 4, slip, seed) for seed, slip in enumerate([0.1, 0.2, 0.3])]
    policy = np.arange(12) % 4
    result = jax.vmap(lambda mdp: jb.evaluate(mdp, policy, 0.999))(jb.stack(models))
    oracle.assert_certified(
        result, np.stack([oracle.values(*oracle.arrays_of(m), policy, 0.999) for m in models])
    )
    with pytest.raises(jb.InvalidInputError, match="model 1 differs"):
        jb.stack([models[0], MDP])
    with pytest.raises(jb.InvalidInputError, match="stack of models"):
        jb.evaluate(jb.stack(models), policy, 0.9)


def test_traced_failures_are_nan_and_spare_the_rest(x64):
    policies = POLICIES[0].copy()
    policies[1, 5] = [1.5, -0.5, 0]
    evaluate = jax.jit(lambda arrays, *args: jb.evaluate(jb.MDP.from_dense(*arrays), *args))
    result = evaluate(ARRAYS, policies, np.array([0.5, 1.5]))
    assert result.status.tolist() == [[0, 5], [4, 4], [0, 5]]
    assert np.array_equal(np.isnan(result.values).all(-1), ~result.converged)
    assert np.array_equal(np.isnan(result.expected_return), ~result.converged)
    assert np.allclose(result.values[::2, 0], EXPECTED[0, ::2, 0, 0], atol=1e-5)
    assert evaluate(ARRAYS, policies, np.array([0.5, -0.5])).status[0].tolist() == [0, 5]
    transitions, rewards = ARRAYS
    negative = transitions + np.r_[2, -2, np.zeros(S - 2)]
    for wrong in (1.1 * transitions, rewards), (negative, rewards), (transitions, rewards * np.nan):
        status = evaluate(wrong, policies, np.array([0.5, 1.5])).status
        assert np.all(status == jb.Status.INVALID_MODEL)


def test_concrete_mistakes_raise_even_under_jit():
    with pytest.raises(jb.InvalidInputError, match="sum to 2"):
        jax.jit(lambda gamma: jb.evaluate(MDP, 2 * POLICIES, gamma))(0.9)


def test_the_step_limit():
    ring, policy, options = (
        jb.problems.cycle(50),
        np.zeros(50, int),
        {"method": "sweeps", "max_steps": 100},
    )
    with pytest.raises(
        jb.ConvergenceError, match=r"1 of 2 members.*values\[1\].*step limit of 100.*rtol="
    ) as caught:
        jb.evaluate(ring, policy, [0.5, 0.999], **options)
    result = caught.value.result
    assert result.status.tolist() == [jb.Status.CONVERGED, jb.Status.STEP_LIMIT]
    expected = oracle.values(*oracle.arrays_of(ring), policy, [0.5, 0.999])
    assert np.all(np.abs(result.values - expected).max(-1) <= result.error_bound)
    for throw in (True, False):
        traced = jax.jit(
            lambda p, throw=throw: jb.evaluate(ring, p, [0.5, 0.999], **options, throw=throw)
        )(policy)
        assert np.isnan(traced.values).any(-1).tolist() == [False, throw]


@pytest.mark.parametrize("method", ["auto", "sweeps"])
def test_the_precision_limit_names_a_tolerance_that_works(method):
    with pytest.raises(jb.ConvergenceError, match="float64 precision") as caught:
        jb.evaluate(MDP, POLICIES, GAMMAS, rtol=1e-15, method=method)
    rtol = float(str(caught.value).split("rtol=")[1].split()[0])
    assert rtol < 1e-10
    oracle.assert_certified(jb.evaluate(MDP, POLICIES, GAMMAS, rtol=rtol, method=method), EXPECTED)


def test_a_looser_tolerance_takes_fewer_steps():
    steps = [
        jb.evaluate(MDP, POLICIES, GAMMAS, method="sweeps", **options).steps.sum()
        for options in ({}, {"rtol": 1e-3}, {"rtol": 0, "atol": 10})
    ]
    assert steps[0] > steps[1] > steps[2]


@pytest.mark.parametrize("method", ["auto", "sweeps"])
def test_warm_starts(method):
    def steps(guess):
        result = jb.evaluate(MDP, POLICIES, GAMMAS, method=method, initial_values=guess)
        oracle.assert_certified(result, EXPECTED)
        return result.steps.sum()

    assert steps(EXPECTED) == 0
    assert steps(EXPECTED + 1e-6 * np.sin(np.arange(S))) <= steps(np.zeros(S))
    assert steps(np.full(S, 1e300)) > 0
    assert steps(np.full(S, np.nan)) > 0


def test_new_numbers_never_recompile(compilations):
    jb.evaluate(MDP, POLICIES, GAMMAS)
    compilations.clear()
    jb.evaluate(MDP, POLICIES[::-1], GAMMAS**2, rtol=1e-5, atol=1e-9, max_steps=500, throw=False)
    assert not compilations


def test_batch_sizes_share_compilations(compilations):
    mdp = jb.problems.chain(7, 0.1)
    policies = oracle.random_policies((200,), 7, 2)
    expected = oracle.values(*oracle.arrays_of(mdp), policies, 0.9)
    for size in range(1, 201):
        oracle.assert_certified(jb.evaluate(mdp, policies[:size], 0.9), expected[:size])
    assert 0 < len(compilations) <= 10


def test_working_memory_does_not_grow_with_the_batch():
    mdp = jb.problems.open_grid(8, 8, 0.2)

    def temporary_bytes(n_policies):
        policies = jax.ShapeDtypeStruct((n_policies, 64, 4), np.float32)
        compiled = (
            jax.jit(lambda p: jb.evaluate(mdp, p, np.linspace(0.5, 0.9, 16)))
            .lower(policies)
            .compile()
        )
        return compiled.memory_analysis().temp_size_in_bytes

    # Beyond the tile, there is only the result itself, in float64 before it is rounded.
    assert temporary_bytes(2**18) - temporary_bytes(2**17) <= 2.5 * 2**17 * 16 * 64 * 8


def test_a_result_that_cannot_fit_is_refused_at_once():
    policies = np.broadcast_to(POLICIES[0, 0], (10**8, S, A))
    with pytest.raises(jb.InvalidInputError, match=r"needs [\d,.]+ GB.*in parts"):
        jb.evaluate(MDP, policies, np.linspace(0, 0.9, 400))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "magic"}, "one of auto, sweeps"),
        ({"rtol": -1}, "rtol is -1"),
        ({"atol": np.nan}, "atol is nan"),
        ({"max_steps": 0}, "max_steps is 0"),
        ({"initial_values": np.zeros(S + 1)}, "initial_values has shape"),
        ({"policy": np.ones((A, S)) / S}, r"policy has shape \(3, 12\)"),
        ({"policy": np.zeros(S)}, "integer actions"),
        ({"gamma": "0.9"}, "gamma must hold real numbers"),
        ({"mdp": ARRAYS}, "mdp is a tuple"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(jb.InvalidInputError, match=message):
        jb.evaluate(**{"mdp": MDP, "policy": POLICIES, "gamma": 0.9} | arguments)


@pytest.mark.parametrize("method", ["auto", "elimination", "sparse_lu"])
def test_a_bandit_has_no_edges(method):
    ones = np.ones((1, 3, 1))
    bandit = jb.MDP.from_successors(0 * ones, ones, [[1, 2, 3]], done=ones)
    assert jb.evaluate(bandit, [[0.5, 0.5, 0]], 0.9, method=method).values.tolist() == [1.5]
