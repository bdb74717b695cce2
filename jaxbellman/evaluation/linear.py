"""Solve a batch of systems, eagerly or in a trace, with one implicit rule for all derivatives.

From x = b + gamma P x, a change in anything gives dx = (db + d(gamma P) x) + gamma P dx: the same
system with another source. Reverse mode solves its transpose. No solver is ever differentiated.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxbellman.evaluation import planning, tiles
from jaxbellman.evaluation.eager import solve_eagerly
from jaxbellman.evaluation.request import Batch, Context, Members
from jaxbellman.evaluation.result import Status
from jaxbellman.evaluation.traced import solve_traced
from jaxbellman.model.chains import Values
from jaxbellman.numerics.arrays import constant
from jaxbellman.operators import backup

_TANGENT_RTOL = 1e-8  # where the caller has given none


def solve(context: Context, batch: Batch) -> Members:
    if not context.is_staged:
        return solve_eagerly(context, batch)
    return attach_derivative(context, batch, solve_traced(*constant((context, batch))))


def attach_derivative(context: Context, batch: Batch, members: Members) -> Members:
    """The same members, known to JAX as the solution of this batch."""
    values = _solution(context, batch, constant(members.values))
    return constant(members)._replace(values=values, returns=values @ context.model.initial)


@jax.custom_jvp
def _solution(context: Context, batch: Batch, values: Array) -> Array:
    return values


@_solution.defjvp
def _differentiate(primals: tuple[Context, Batch, Array], tangents: Any) -> tuple[Array, Array]:
    context, batch, _ = primals
    solution = _solution(*primals)
    _, forcing = jax.jvp(
        lambda context, batch: backup_batch(context, batch, solution), primals[:2], tangents[:2]
    )

    def operator(values: Array) -> Array:
        return values - backup_batch(
            context, batch._replace(sources=jnp.zeros_like(values[:, :1])), values
        )

    def solve_for(sources: Array, transposed: bool) -> Array:
        rtol = context.tolerance[0]
        relative = context.with_tolerance(jnp.where(rtol > 0, rtol, _TANGENT_RTOL))
        problem = (
            relative.with_options(transposed=transposed),
            batch._replace(sources=sources, starts=None),
        )
        solved = solve_traced(*constant(problem))
        # A member that is left out gives 0, unless the caller has marked it with NaN.
        failed = (solved.status == Status.STEP_LIMIT) | (solved.status == Status.PRECISION_LIMIT)
        skipped = (solved.status >= Status.INVALID_MODEL)[..., None]
        return (
            jnp.where(skipped, 0 * sources, solved.values)
            * jnp.where(failed & context.options.throw, jnp.nan, 1)[..., None]
        )

    transposed = context.options.transposed
    change = jax.lax.custom_linear_solve(
        operator,
        forcing,
        solve=lambda _, sources: solve_for(sources, transposed),
        transpose_solve=lambda _, sources: solve_for(sources, not transposed),
    )
    return solution, change


def backup_batch(
    context: Context, batch: Batch, values: Float[Array, "B G S"]
) -> Float[Array, "B G S"]:
    """source + gamma P_pi values, tile by tile."""
    model, transposed = context.model, context.options.transposed
    size, by_gamma = planning.for_backups(context, batch)

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def for_tile(tile: Batch, values: Float[Array, "G S B"]) -> Float[Array, "G S B"]:
        system, _ = tiles.read_system(model, tile, transposed)
        probabilities = system.policy.probabilities[..., None]

        def expect(values: Values) -> Values:
            if transposed:
                return context.structure.flow_form().build(model, system.policy).expect(values)
            # Fused with the average, as the solvers have it, this would be slow in reverse mode.
            by_action = jax.lax.optimization_barrier(model.storage.expect(values))
            return (probabilities * by_action).sum(axis=1)

        if not by_gamma:
            expected = expect(tiles.as_values(values))
            return backup(system.source, system.gammas, expected).transpose(2, 0, 1)

        @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
        def discount(member: tuple[Array, Array]) -> Array:
            gammas, values = member
            return gammas * expect(values[..., None])[..., 0]

        return system.source.transpose(2, 0, 1) + jax.lax.map(discount, (system.gammas.T, values))

    tiled = tiles.to_tiles((batch._replace(starts=None), values), size)
    backed_up = tiles.map_tiles(lambda tile: for_tile(*tile), tiled)
    return jnp.moveaxis(backed_up, -1, 1).reshape(-1, *values.shape[1:])[: len(values)]
