"""Time what follows from v beside the best way to do it in NumPy, SciPy, JAX or QuantEcon."""

import bench  # noqa: F401  (sets the environment first)

# isort: split


from collections.abc import Callable
from typing import Any

import cyclopts
import jax
import jax.numpy as jnp
import numpy as np
from bench import cpu_peers, report, timing, workloads
from bench.problem import Problem

import jaxbellman as jb

GAMMAS = np.array(workloads.SIXTEEN)


def compare(name: str, ours: Callable[[], Any], **peers: Callable[[], Any]) -> None:
    answer, times = np.asarray(ours()), {}
    for peer, run in peers.items():
        first, theirs = timing.once(run)
        np.testing.assert_allclose(theirs, answer, rtol=0, atol=1e-7 * np.abs(answer).max())
        times[peer] = first if first > 5 else timing.warm(run, 0.3)
    best, seconds = min(times, key=lambda peer: times[peer]), timing.warm(ours, 0.3)
    print(report.beside_peer(name, seconds, best, times[best]), flush=True)


def _lake(n_policies: int) -> tuple[jb.MDP, Problem, np.ndarray]:
    mdp = jb.from_gymnasium("FrozenLake8x8-v1")
    return mdp, Problem(mdp), workloads.stochastic(mdp, n_policies, 0)


def _chains(transitions: Any, policies: Any) -> Any:
    return (policies.swapaxes(0, 1) @ transitions).swapaxes(0, 1)


def _solve(chains: np.ndarray, sources: np.ndarray, gammas: Any) -> np.ndarray:
    identity = np.eye(chains.shape[-1])
    return np.stack(
        [
            np.linalg.solve(identity - gamma * chains, sources[..., None])[..., 0]
            for gamma in gammas
        ],
        axis=1,
    )


def gradient() -> None:
    mdp, problem, policies = _lake(256)
    initial = np.asarray(mdp.initial)

    def by_theorem() -> np.ndarray:
        chains, rewards = _chains(problem.dense, policies), (policies * problem.rewards).sum(-1)
        values, visits = _solve(chains, rewards, GAMMAS), _solve(chains.mT, initial, GAMMAS)
        q = problem.rewards + GAMMAS[:, None, None] * np.tensordot(values, problem.dense, (2, 2))
        return (visits[..., None] * q).sum(axis=1)

    def dense_objective(policies: jax.Array) -> jax.Array:
        systems = jnp.eye(64) - GAMMAS[:, None, None, None] * _chains(problem.dense, policies)
        return (
            jnp.linalg.solve(systems, (policies * problem.rewards).sum(-1)[None, ..., None])[..., 0]
            @ initial
        ).sum()

    dense = jax.jit(jax.grad(dense_objective))
    ours = jax.jit(jax.grad(lambda x: jb.evaluate(mdp, x, GAMMAS).expected_return.sum()))
    compare(
        "Gradient, lake, 256 policies",
        lambda: ours(policies),
        numpy=by_theorem,
        jax=lambda: dense(policies),
    )


def gradient_cost() -> None:
    """Value and gradient together, in compiled evaluations."""
    models = {
        "lake": (jb.from_gymnasium("FrozenLake8x8-v1"), 256),
        "grid 40x40": (jb.problems.open_grid(40, 40, 0.2), 32),
        "dense 500": (jb.problems.random_dense(500, 8), 32),
        "garnet 20,000": (jb.problems.garnet(20_000), 8),
        "garnet 100,000": (jb.problems.garnet(100_000), 16),
    }
    for name, (mdp, count) in models.items():
        policies = workloads.stochastic(mdp, count, 0)
        ratios = [
            _gradient_ratio(mdp, policies, gammas, field, closed_over)
            for field, closed_over in (
                ("expected_return", False),
                ("expected_return", True),
                ("values", True),
            )
            for gammas in (0.99, GAMMAS)
        ]
        print("|", " | ".join([name, *(f"{ratio:.1f}" for ratio in ratios)]), "|", flush=True)


def _gradient_ratio(
    mdp: jb.MDP, policies: np.ndarray, gammas: Any, field: str, closed_over: bool
) -> float:
    def evaluate(policies: jax.Array, given: jb.MDP | None) -> jb.Evaluation:
        return jb.evaluate(given or mdp, policies, gammas)

    given = (policies, None if closed_over else mdp)
    value = jax.jit(lambda *given: evaluate(*given).values)
    both = jax.jit(jax.value_and_grad(lambda *given: getattr(evaluate(*given), field).sum()))
    return timing.ratio(lambda: both(*given), lambda: value(*given))


def occupancy() -> None:
    mdp, problem, policies = _lake(1024)
    compare(
        "Occupancy, lake, 1,024 policies",
        lambda: jb.occupancy(mdp, policies, GAMMAS).values,
        numpy=lambda: _solve(_chains(problem.dense, policies).mT, np.asarray(mdp.initial), GAMMAS),
    )


def undiscounted() -> None:
    mdp, problem, policies = _lake(8192)
    compare(
        "Gamma = 1, lake, 8,192 policies",
        lambda: jb.evaluate(mdp, policies, [1]).values,
        numpy=lambda: cpu_peers.batched_numpy(problem)(policies, np.ones(1)),
    )


def ensemble() -> None:
    models = [
        jb.problems.open_grid(8, 8, slip, seed)
        for seed, slip in enumerate(np.linspace(0.05, 0.5, 256))
    ]
    stacked, policy = jb.stack(models), workloads.stochastic(models[0], 1, 0)[0]
    problems = [Problem(model) for model in models]
    transitions, rewards = (
        np.stack([p.dense for p in problems]),
        np.stack([p.rewards for p in problems]),
    )
    ours = jax.jit(jax.vmap(lambda mdp: jb.evaluate(mdp, policy, GAMMAS).values))
    compare(
        "Ensemble, 256 8x8 grids",
        lambda: ours(stacked),
        numpy=lambda: _solve(
            (policy[:, None] @ transitions)[:, :, 0], (policy * rewards).sum(-1), GAMMAS
        ),
    )


def control() -> None:
    from mdpsolver import model
    from quantecon.markov import DiscreteDP

    models = {
        "garnet 20,000": jb.problems.garnet(20_000),
        "grid 60x60": jb.problems.open_grid(60, 60, 0.2),
    }
    for name, mdp in models.items():
        problem = Problem(mdp)
        pairs = np.divmod(np.arange(problem.rewards.size), mdp.n_actions)
        rows = {
            key: [
                [row.tolist() for row in rows[first : first + 4]]
                for first in range(0, len(rows), 4)
            ]
            for key, part in (
                ("tranMatProbs", problem.matrix.data),
                ("tranMatColumns", problem.matrix.indices),
            )
            for rows in [np.split(part, problem.matrix.indptr[1:-1])]
        }

        def by_quantecon(problem: Problem = problem, pairs: Any = pairs) -> list[np.ndarray]:
            return [
                DiscreteDP(problem.rewards.ravel(), problem.matrix, gamma, *pairs).solve("pi").v
                for gamma in GAMMAS
            ]

        def by_mdpsolver(problem: Problem = problem, rows: Any = rows) -> list[list[float]]:
            programs = [model() for _ in GAMMAS]
            for program, gamma in zip(programs, GAMMAS, strict=True):
                program.mdp(discount=float(gamma), rewards=problem.rewards.tolist(), **rows)
                program.solve(tolerance=1e-8 / (1 - gamma))
            return [program.getValueVector() for program in programs]

        # QuantEcon's sparse LU would not finish on a garnet.
        peers = {"mdpsolver": by_mdpsolver} | (
            {"quantecon": by_quantecon} if "grid" in name else {}
        )
        compare(f"Optimize, {name}", lambda mdp=mdp: jb.optimize(mdp, GAMMAS).values, **peers)


PARTS = {
    part.__name__: part
    for part in (gradient, gradient_cost, occupancy, undiscounted, ensemble, control)
}


def main(*names: str) -> None:
    """Print our milliseconds, the best peer, its milliseconds, and the ratio. There are 16 gammas.

    Args:
        names: Any of gradient, gradient_cost, occupancy, undiscounted, ensemble and control.
    """
    jax.config.update("jax_enable_x64", True)
    for name in names or PARTS:
        PARTS[name]()


if __name__ == "__main__":
    cyclopts.run(main)
