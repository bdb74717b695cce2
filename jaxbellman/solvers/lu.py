"""The closed form v = (I - gamma P)^-1 r, by dense LU factorisation."""

from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxbellman.model.chains import ChainForm, ExplicitChain, Values
from jaxbellman.numerics.arrays import pytree
from jaxbellman.solvers.direct import Factoriser, Inverse, Result


def _factorise(chain: Float[Array, "S S"], gamma: Array) -> tuple[Array, Array]:
    # Of the transpose, because LAPACK keeps columns together.
    factors, _, permutation = jax.lax.linalg.lu((jnp.eye(len(chain)) - gamma * chain).T)
    return factors, permutation


def _substitute(factors: Array, permutation: Array, source: Float[Array, "S"]) -> Array:
    solve = jax.scipy.linalg.solve_triangular
    halfway = solve(factors, source, trans="T", lower=False)
    permuted = solve(factors, halfway, trans="T", lower=True, unit_diagonal=True)
    return jnp.zeros_like(source).at[permutation].set(permuted, unique_indices=True)


@pytree
class DenseLU(Factoriser):
    name: ClassVar[str] = "lu"
    form: ChainForm

    def with_inverse(
        self, chain: ExplicitChain, gammas: Array, use: Callable[[Inverse], Result]
    ) -> Result:
        matrices = chain.matrices()
        factors = jax.vmap(jax.vmap(_factorise, (None, 0)))(matrices, gammas)
        ends = (matrices.sum(axis=-1) == 0).T[..., None]

        def inverse(source: Values) -> Values:
            solved = jax.vmap(jax.vmap(_substitute))(*factors, jnp.moveaxis(source, 0, -1))
            # A row swap can leave rounding where the answer is exact, as at a terminal state.
            return jnp.where(ends, source, jnp.moveaxis(solved, -1, 0))

        return use(inverse)
