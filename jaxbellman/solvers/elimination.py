"""Batched state elimination: sparse Gaussian elimination for all (policy, gamma) pairs at once.

They share one sparsity pattern and I - gamma P needs no pivoting, so one schedule serves them all.
"""

from collections.abc import Callable
from typing import ClassVar

import jax
from jaxtyping import Array, Float

from jaxbellman.model.chains import EdgeChain, EdgeForm, Values
from jaxbellman.numerics.arrays import IN_BOUNDS, pytree, take, take_or_zero
from jaxbellman.solvers.direct import Factoriser, Inverse, Result
from jaxbellman.solvers.schedule import Packets, Schedule

Table = Float[Array, "slots lanes"]


@pytree
class Elimination(Factoriser):
    name: ClassVar[str] = "elimination"
    form: EdgeForm
    schedule: Schedule

    def with_inverse(
        self, chain: EdgeChain, gammas: Array, use: Callable[[Inverse], Result]
    ) -> Result:
        weights = take_or_zero(chain.weights, self.schedule.edges)
        factors = _run(
            self.schedule.factor, (weights[..., None] * gammas).reshape(len(weights), -1)
        )

        def inverse(source: Values) -> Values:
            lanes = source.reshape(len(source), -1)
            return _run(self.schedule.substitute, lanes, factors).reshape(source.shape)

        return use(inverse)


def _run(packets: Packets, table: Table, factors: Table | None = None) -> Table:
    def add_paths(table: Table, packet: Array) -> tuple[Table, None]:
        weights = table if factors is None else factors
        target, loop, *terms = packet
        paths = (
            take(weights, left) * take(table, right)
            for left, right in zip(terms[::2], terms[1::2], strict=True)
        )
        gained = sum(paths, next(paths)) / (1 - take(weights, loop))
        return table.at[target].add(gained, **IN_BOUNDS), None

    return jax.lax.scan(add_paths, table, packets)[0]
