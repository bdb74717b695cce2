"""Batched state elimination: sparse Gaussian elimination for all (policy, gamma) pairs at once.

They share one sparsity pattern and I - gamma P needs no pivoting, so one schedule serves them all.
"""

from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxbellman.model.chains import EdgeChain, EdgeForm, Values
from jaxbellman.numerics.arrays import IN_BOUNDS, pytree, take, take_or_zero
from jaxbellman.solvers.direct import Factoriser, Inverse, Result
from jaxbellman.solvers.schedule import Packets, Schedule

Table = Float[Array, "slots *columns lanes"]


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
            lanes = source.reshape(len(source), *source.shape[1:-2], -1)
            return _run(self.schedule.substitute, lanes, factors).reshape(source.shape)

        return use(inverse)

    def on_columns(self, inverse: Inverse, sources: Float[Array, "S B G D"]) -> Array:
        # Under vmap, XLA's scatter is many times slower than with the columns beside the lanes.
        return jnp.moveaxis(inverse(jnp.moveaxis(sources, 3, 1)), 1, 3)


def _run(packets: Packets, table: Table, factors: Table | None = None) -> Table:
    def add_paths(table: Table, packet: Array) -> tuple[Table, None]:
        target, loop, *terms = packet

        def weights(slots: Array) -> Array:
            taken = take(table if factors is None else factors, slots)
            return jnp.expand_dims(taken, range(1, table.ndim - 1))

        paths = (
            weights(left) * take(table, right)
            for left, right in zip(terms[::2], terms[1::2], strict=True)
        )
        gained = sum(paths, next(paths)) / (1 - weights(loop))
        return table.at[target].add(gained, **IN_BOUNDS), None

    return jax.lax.scan(add_paths, table, packets)[0]
