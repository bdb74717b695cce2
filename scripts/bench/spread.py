"""Inputs of many kinds and sizes, on which `method="auto"` is set beside each explicit method."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import jaxbellman as jb
from bench.workloads import Policies, deterministic, stochastic, thresholds
from jaxbellman import problems


class Case(NamedTuple):
    model: Callable[[], jb.MDP]
    policies: Policies
    n_policies: int
    n_gammas: int
    top_gamma: float = 0.999

    @property
    def gammas(self) -> np.ndarray:
        lowest = min(0.9, self.top_gamma) if self.n_gammas > 1 else self.top_gamma
        return 1 - np.geomspace(1 - lowest, 1 - self.top_gamma, self.n_gammas)


def acyclic(n_states: int, reach: int, seed: int) -> jb.MDP:
    """Each step goes forward by up to `reach` states, until the last."""
    rng = np.random.default_rng(seed)
    ahead = np.arange(n_states)[:, None, None] + rng.integers(1, reach + 1, (n_states, 3, 2))
    chances = rng.dirichlet(np.ones(2), (n_states, 3))
    return jb.MDP.from_successors(
        np.minimum(ahead, n_states - 1), chances, rng.random((n_states, 3)), terminal=[n_states - 1]
    )


def sticky_dense(n_states: int, seed: int) -> jb.MDP:
    """Dense, but nearly all of each row's mass is on close neighbours."""
    rng = np.random.default_rng(seed)
    distance = np.abs(np.subtract.outer(*[np.arange(n_states)] * 2))[:, None]
    weights = rng.random((n_states, 3, n_states)) * (np.exp(-distance) + 1e-8)
    return jb.MDP.from_dense(weights, rng.random((n_states, 3)), normalize=True)


def ring_or_jump(n_states: int, seed: int) -> jb.MDP:
    """One action goes round a ring and never mixes; the other jumps at random."""
    rng = np.random.default_rng(seed)
    successors = rng.integers(n_states, size=(n_states, 2, 3))
    successors[:, 0] = ((np.arange(n_states) + 1) % n_states)[:, None]
    return jb.MDP.from_successors(
        successors, np.full(successors.shape, 1 / 3), rng.random((n_states, 2))
    )


def jump_rates(mdp: jb.MDP, count: int, seed: int) -> np.ndarray:
    rates = np.geomspace(1e-3, 1, count)[:, None].repeat(mdp.n_states, axis=1)
    return np.stack([1 - rates, rates], axis=-1)


def cases(size: float, seed: int) -> dict[str, Case]:
    """`size` is a factor on the number of states of the larger models."""

    def n(count: int, power: float = 1) -> int:
        return round(count * size**power)

    def garnet(n_states: int, n_actions: int = 4, n_outcomes: int = 5) -> Callable[[], jb.MDP]:
        return lambda: problems.garnet(n(n_states), n_actions, n_outcomes, seed)

    def grid(height: int, width: int, slip: float) -> Callable[[], jb.MDP]:
        return lambda: problems.open_grid(n(height, 0.5), n(width, 0.5), slip, seed)

    def dense(n_states: int, n_actions: int) -> Callable[[], jb.MDP]:
        return lambda: problems.random_dense(n(n_states), n_actions, 1, seed)

    made = functools.partial
    return {
        "2x2 world": Case(problems.zhao_grid_2x2, stochastic, 100_000, 4),
        "2x2 world, one policy": Case(problems.zhao_grid_2x2, stochastic, 1, 400, 0.99999),
        "5x5 world": Case(problems.zhao_grid_5x5, deterministic, 10_000, 8),
        "cliff": Case(
            made(jb.from_gymnasium, "CliffWalkingSlippery-v1"), stochastic, 500, 40, 0.99999
        ),
        "rainy taxi": Case(
            made(jb.from_gymnasium, "Taxi-v4", is_rainy=True), deterministic, 300, 1, 0.99
        ),
        "dense 8": Case(dense(8, 3), stochastic, 50_000, 1, 0.95),
        "dense 40": Case(dense(40, 4), stochastic, 2000, 8),
        "dense 300": Case(dense(300, 20), deterministic, 20, 16),
        "dense 2000, one policy": Case(dense(2000, 4), stochastic, 1, 1, 0.99),
        "sticky 24": Case(made(sticky_dense, n(24), seed), stochastic, 2000, 16, 0.99999),
        "sticky 100": Case(made(sticky_dense, n(100), seed), stochastic, 100, 32),
        "sticky 100, one gamma": Case(made(sticky_dense, n(100), seed), stochastic, 500, 1),
        "sticky 700": Case(made(sticky_dense, n(700), seed), stochastic, 4, 24),
        "garnet 50": Case(garnet(50), stochastic, 4000, 2),
        "garnet 500": Case(garnet(500), stochastic, 200, 100, 0.99999),
        "garnet 5000, thin": Case(garnet(5000, 2, 2), deterministic, 32, 8),
        "garnet 20000, one successor": Case(garnet(20_000, 3, 1), deterministic, 16, 4),
        "garnet 10^6": Case(garnet(1_000_000, 2, 3), stochastic, 1, 1, 0.99),
        "grid 20x20": Case(grid(20, 20, 0.1), stochastic, 500, 3),
        "grid 45x45": Case(grid(45, 45, 0.3), deterministic, 40, 60),
        "grid 60x60, low gamma": Case(grid(60, 60, 0.2), stochastic, 64, 1, 0.5),
        "grid 150x150, one policy": Case(grid(150, 150, 0.2), stochastic, 1, 1),
        "grid 120x120, 400 gammas": Case(grid(120, 120, 0.2), stochastic, 1, 400, 0.99999),
        "strip 6x2000": Case(grid(6, 2000, 0.2), stochastic, 16, 8),
        "maze 30x30": Case(grid(30, 30, 0), deterministic, 2000, 4),
        "cycle 1000": Case(made(problems.cycle, n(1000)), stochastic, 1, 100, 0.99999),
        "cycle 10^6": Case(made(problems.cycle, n(1_000_000)), deterministic, 1, 2, 0.99999),
        "queue 200000": Case(made(problems.queue, n(200_000)), thresholds, 1, 1),
        "tandem 2": Case(made(problems.tandem_queue, n(50, 1 / 2)), stochastic, 32, 12),
        "tandem 3": Case(made(problems.tandem_queue, n(17, 1 / 3), 3), deterministic, 4, 4),
        "tandem 4, one policy": Case(made(problems.tandem_queue, n(8, 1 / 4), 4), stochastic, 1, 1),
        "inventory 100": Case(made(problems.inventory, n(100), 20, 15), deterministic, 500, 8),
        "inventory 3000": Case(made(problems.inventory, n(3000), 6, 8), stochastic, 24, 16),
        "acyclic, long": Case(made(acyclic, n(20_000), 6, seed), stochastic, 16, 8),
        "acyclic, wide": Case(made(acyclic, n(20_000), n(3000), seed), stochastic, 16, 8),
        "ring or jump": Case(made(ring_or_jump, n(800), seed), jump_rates, 32, 8),
    }
