"""The closed form v = (I - gamma P)^-1 r, by dense LU factorisation."""

from collections.abc import Callable
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Bool, Float

from jaxbellman.model.chains import ChainForm, ExplicitChain, Values
from jaxbellman.numerics import float64
from jaxbellman.numerics.arrays import pytree, static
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


def _over_members(function: Callable[..., Any], *arrays: Array) -> Any:
    """Map over the leading axes [B, G]. The first array may have only one for all gammas."""
    n_policies, n_gammas = arrays[-1].shape[:2]

    def together(*arrays: Array) -> Any:
        shared = (jnp.broadcast_to(x, (n_policies, n_gammas, *x.shape[2:])) for x in arrays)
        return jax.vmap(jax.vmap(function))(*shared)

    def one_by_one(*arrays: Array) -> Any:
        def for_member(index: Array) -> Any:
            return function(*(x[index // n_gammas, index % x.shape[1]] for x in arrays))

        results = jax.lax.map(for_member, jnp.arange(n_policies * n_gammas))
        return jax.tree.map(lambda x: x.reshape(n_policies, n_gammas, *x.shape[1:]), results)

    if n_policies * n_gammas == 1:
        return together(*arrays)
    # A batched LAPACK call waits for XLA's thread pool from inside it, so several can deadlock.
    return jax.lax.platform_dependent(*arrays, cpu=one_by_one, default=together)


def _solve_on_host(matrices: np.ndarray, gammas: np.ndarray, source: np.ndarray) -> np.ndarray:
    # Unlike lu_factor, these neither warn nor raise where the system is singular to rounding.
    factorise, substitute = cast(Any, scipy.linalg.get_lapack_funcs(("getrf", "getrs")))
    values = np.zeros(source.shape)
    for policy, column in np.argwhere(source.any(axis=0)):
        system = -gammas[policy, column] * matrices[policy]
        system.flat[:: len(system) + 1] += 1
        factors, pivots, _ = factorise(system.T, overwrite_a=True)
        values[:, policy, column] = substitute(factors, pivots, source[:, policy, column], 1)[0]
    return values


def _ends(matrices: Array) -> Bool[Array, "S B 1"]:
    """Where the answer is the source, as at a terminal state. A row swap can leave rounding."""
    return (matrices.sum(axis=-1) == 0).T[..., None]


@pytree
class DenseLU(Factoriser):
    name: ClassVar[str] = "lu"
    form: ChainForm
    on_host: bool = static()  # where LAPACK can use every core for one large matrix

    def solve(self, chain: ExplicitChain, gammas: Array, source: Values) -> Values:
        if not self.on_host:
            return super().solve(chain, gammas, source)
        matrices = chain.matrices()
        solved = float64.on_host(_solve_on_host, source.shape, matrices, gammas, source)
        return jnp.where(_ends(matrices), source, solved)

    def with_inverse(
        self, chain: ExplicitChain, gammas: Array, use: Callable[[Inverse], Result]
    ) -> Result:
        matrices = chain.matrices()
        factors, ends = _over_members(_factorise, matrices[:, None], gammas), _ends(matrices)

        def inverse(source: Values) -> Values:
            solved = _over_members(_substitute, *factors, jnp.moveaxis(source, 0, -1))
            return jnp.where(ends, source, jnp.moveaxis(solved, -1, 0))

        return use(inverse)
