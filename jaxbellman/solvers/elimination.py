"""Batched state elimination: sparse Gaussian elimination for all (policy, gamma) pairs at once.

They share one sparsity pattern and I - gamma P needs no pivoting, so one schedule serves them all.
"""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxbellman.model.chains import EdgeChain, EdgeForm, Values
from jaxbellman.numerics.arrays import IN_BOUNDS, pytree, static, take
from jaxbellman.solvers.base import Goal, Proposal, Solver, by_gamma_groups, in_one_step
from jaxbellman.solvers.schedule import Packets, Schedule

Table = Float[Array, "slots lanes"]


@pytree
class Elimination(Solver):
    name: ClassVar[str] = "elimination"
    form: EdgeForm
    schedule: Schedule
    gammas_at_once: int = static()

    def solve(self, chain: EdgeChain, gammas: Array, source: Values, goal: Goal) -> Proposal:
        def solve_group(gammas: Array, source: Values) -> Values:
            lanes = source.reshape(len(source), -1)
            edges = (chain.weights[..., None] * gammas).reshape(-1, lanes.shape[1])
            table = jnp.pad(edges, ((0, self.schedule.n_slots - len(edges)), (0, 0)))
            factors = _run(self.schedule.factor, table)
            solved = _run(self.schedule.substitute, lanes, factors)
            return (solved / (1 - take(factors, self.schedule.loops))).reshape(source.shape)

        return in_one_step(by_gamma_groups(solve_group, gammas, source, self.gammas_at_once), goal)


def _run(packets: Packets, table: Table, factors: Table | None = None) -> Table:
    def add_paths(table: Table, packet: Array) -> tuple[Table, None]:
        weights = table if factors is None else factors
        paths = (
            take(weights, left) * take(table, right) / (1 - take(weights, loop))
            for left, right, loop in packet[1:].reshape(-1, 3, packet.shape[1])
        )
        return table.at[packet[0]].add(sum(paths, next(paths)), **IN_BOUNDS), None

    return jax.lax.scan(add_paths, table, packets)[0]
