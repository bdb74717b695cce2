"""Time each public function beside the obvious way to do it in NumPy or SciPy."""

import bench  # noqa: F401  (sets the environment first)

# isort: split
import dataclasses
import time
from collections.abc import Callable
from typing import Any

import cyclopts
import numpy as np
from bench import report, timing, workloads
from bench.plain import Plain

import jaxbellman as jb

GAMMAS = np.array([0.5, 0.9, 0.95, 0.99])
# A model and a number of policies
INPUTS = {
    "small": (lambda: jb.problems.garnet(30, 3, 4, seed=5), 3),
    "grid": (lambda: jb.problems.open_grid(70, 90, 0.15, seed=5), 20),
    "garnet": (lambda: jb.problems.garnet(30_000, 5, 3, seed=5), 10),
    "dense": (lambda: jb.problems.random_dense(700, 6, seed=5), 24),
}
SAMPLED = ("monte_carlo", "td0")


def calls(mdp: jb.MDP, policies: np.ndarray) -> dict[str, tuple[Callable[[], Any], ...]]:
    """Ours and the plain way, by name."""
    plain, rng = Plain(mdp, policies, GAMMAS), np.random.default_rng(0)
    batch = (mdp, policies, GAMMAS)
    values = rng.random((len(policies), len(GAMMAS), mdp.n_states))
    q, features = plain.q(values), rng.random((mdp.n_states, 6))
    result = jb.evaluate(*batch)
    returns = values[0].T.copy()  # as if there were as many policies as states
    many = dataclasses.replace(result, expected_return=returns, error_bound=0 * returns)
    rivals = jb.optimize(mdp, [0, 0.99]).policy
    return {
        "bellman": (lambda: jb.bellman(*batch, values), lambda: plain.average(plain.q(values))),
        "bellman_q": (lambda: jb.bellman_q(*batch, q), lambda: plain.q(plain.average(q))),
        "bellman_optimal": (
            lambda: jb.bellman_optimal(mdp, GAMMAS, values),
            lambda: plain.q(values).max(axis=-1),
        ),
        "q_values": (lambda: jb.q_values(mdp, GAMMAS, values), lambda: plain.q(values)),
        "advantage": (
            lambda: jb.advantage(mdp, GAMMAS, values),
            lambda: plain.q(values) - values[..., None],
        ),
        "greedy": (lambda: jb.greedy(mdp, GAMMAS, values), lambda: plain.q(values).argmax(axis=-1)),
        "induced_chain": (lambda: jb.induced_chain(mdp, policies[0])[0], plain.dense_chain),
        "iterate": (lambda: jb.iterate(*batch, 20), lambda: plain.iterate(20)),
        "iterate, in place": (
            lambda: jb.iterate(*batch, 5, in_place=True),
            lambda: plain.iterate_in_place(5),
        ),
        "discounted_return": (
            lambda: jb.discounted_return(values[:, 0], GAMMAS),
            lambda: plain.discounted_return(values[:, 0]),
        ),
        "evaluate, horizon": (
            lambda: jb.evaluate(*batch, horizon=100).values,
            lambda: plain.finite(100),
        ),
        "evaluate, warm": (
            lambda: jb.evaluate(*batch, initial_values=result.values + 1e-3 * values).values,
            plain.values,
        ),
        "occupancy": (lambda: jb.occupancy(*batch).values, plain.occupancy),
        "successor_features": (
            lambda: jb.successor_features(*batch, features).values,
            lambda: plain.successor_features(features),
        ),
        "return_variance": (lambda: jb.return_variance(*batch).values, plain.variance),
        "average_reward": (lambda: jb.average_reward(mdp, policies).bias, plain.bias),
        "optimize": (lambda: jb.optimize(mdp, GAMMAS).values, plain.optimum),
        "optimize, horizon": (
            lambda: jb.optimize(mdp, GAMMAS, horizon=50).values,
            lambda: plain.finite_optimum(50),
        ),
        "rank": (lambda: jb.rank(many), lambda: plain.rank(returns, many.error_bound)),
        "crossings": (lambda: jb.crossings(mdp, *rivals), lambda: plain.crossings(rivals)),
        "monte_carlo": (
            lambda: jb.monte_carlo(mdp, policies[0], 0.8, 0, n_episodes=20).values,
            lambda: plain.monte_carlo(0.8, 20),
        ),
        "td0": (
            lambda: jb.td0(mdp, policies[0], 0.8, 0, n_steps=300, step_size=0.1).values,
            lambda: plain.td0(0.8, 300, 0.1),
        ),
    }


def compare(name: str, ours: Callable[[], Any], theirs: Callable[[], Any]) -> str:
    answer = ours()
    time.sleep(0.2)  # for the last peer's BLAS threads to stop spinning
    seconds, (first, expected) = timing.warm(ours, 0.1), timing.once(theirs)
    if name in SAMPLED:
        np.testing.assert_allclose(answer.mean(), expected.mean(), rtol=0.1)
    else:
        np.testing.assert_allclose(answer, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    ratio = (first if first > 0.5 else timing.warm(theirs, 0.1)) / seconds
    return f"{seconds * 1e3:.3g} ms, {ratio:.2g}x"


def main(*names: str, inputs: tuple[str, ...] = tuple(INPUTS)) -> None:
    """Print our time, and the plain way's over ours.

    Args:
        names: The functions to time; all by default.
        inputs: Any of small, grid, garnet and dense.
    """
    cells: dict[str, list[str]] = {}
    for kind in inputs:
        build, count = INPUTS[kind]
        mdp = build()
        for name, pair in calls(mdp, workloads.stochastic(mdp, count, 0)).items():
            if not names or name in names:
                too_large = name == "induced_chain" and mdp.n_states > 10_000
                cells.setdefault(name, []).append("" if too_large else compare(name, *pair))
                print(kind, name, cells[name][-1], flush=True)
    print(report.markdown(["Function", *inputs], [[name, *row] for name, row in cells.items()]))


if __name__ == "__main__":
    cyclopts.run(main)
