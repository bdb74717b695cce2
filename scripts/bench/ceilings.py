"""What the machine can do at most, and how near one backup comes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxbellman as jb
from bench import timing
from bench.problem import Problem
from jaxbellman.model.policy import Stochastic
from jaxbellman.numerics import float64


def measure() -> dict[str, float]:
    """Copy bandwidth in bytes read and written per second, and float64 operations per second."""
    on_cpu = jax.default_backend() == "cpu"
    side, length = (2048, 2**25) if on_cpu else (8192, 2**28)
    with jax.enable_x64(True):
        matrix = jax.random.uniform(jax.random.key(0), (side, side))
        vector = jax.random.uniform(jax.random.key(1), (length,))
        # In a loop, so that the time is not that of mapping fresh memory.
        copies = jax.jit(lambda x: jax.lax.fori_loop(0, 50, lambda i, y: y * 0.999 + i, x))
        product = jax.jit(jnp.matmul)
        timing.once(lambda: (copies(vector), product(matrix, matrix)))
        return {
            "bytes_per_second": 50 * 16 * length / timing.warm(lambda: copies(vector), 0.3),
            "flops": 2 * side**3 / timing.warm(lambda: product(matrix, matrix), 0.3),
        }


def backup_rates(mdp: jb.MDP, n_lanes: int, n_outcomes: int, dense: bool) -> dict[str, float]:
    """The rate of P_pi @ V for `n_lanes` policies, as the sweeps run it.

    A sparse one moves each outcome's index and probability, and for each lane the successor's
    value, the policy and the result.
    """
    n_states, n_actions, repeats = mdp.n_states, mdp.n_actions, 10

    @jax.jit
    def sweeps(model: object, policy: jax.Array, values: jax.Array) -> jax.Array:
        chain = mdp.structure.mixed_form().build(model, Stochastic(policy))
        return jax.lax.fori_loop(0, repeats, lambda _, v: chain.expect(v), values)

    rng = np.random.default_rng(0)
    policy, values = float64.to_device(
        (
            rng.random((n_states, n_actions, n_lanes)) * 2 / n_actions,
            rng.random((n_states, n_lanes, 1)),
        )
    )
    with jax.enable_x64(True):
        timing.once(lambda: sweeps(mdp.operand, policy, values))
        seconds = timing.warm(lambda: sweeps(mdp.operand, policy, values), 0.3) / repeats
    if dense:
        return {"flops": 2 * n_states**2 * n_actions * n_lanes / seconds}
    moved = 12 * n_outcomes + 8 * n_lanes * (n_outcomes + n_states * n_actions + n_states)
    return {"bytes_per_second": moved / seconds}


def of_workload(
    mdp: jb.MDP, problem: Problem, policies: np.ndarray, row: dict[str, Any]
) -> dict[str, Any]:
    """The least that the whole call must move or multiply, and the rate of its backups."""
    n_values = len(policies) * row["gammas"] * mdp.n_states
    figures: dict[str, Any] = {"bytes": policies.nbytes + 8 * n_values, "flops": 0}
    if row["method"].startswith("sweeps") and not problem.can_factorise:
        n_outcomes = problem.matrix.size
        lanes = min(
            len(policies), 1024 if problem.is_dense else 8 if jax.default_backend() == "cpu" else 32
        )
        figures["backup"] = backup_rates(mdp, lanes, n_outcomes, problem.is_dense)
        products = n_outcomes * len(policies) * row["steps"]
        figures["flops" if problem.is_dense else "bytes"] += products * (
            2 if problem.is_dense else 8
        )
    return figures
