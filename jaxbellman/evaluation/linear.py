"""Solve a batch of systems, eagerly or in a trace, with one implicit rule for all derivatives.

From x = b + gamma P x, a change in anything gives dx = (db + d(gamma P) x) + gamma P dx: the same
system with another source. Reverse mode solves its transpose. No solver is ever differentiated.
The return changes by that source weighted by the occupancy, which is the policy-gradient theorem.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxbellman.evaluation import backups
from jaxbellman.evaluation.eager import solve_eagerly
from jaxbellman.evaluation.request import Batch, Context, Members
from jaxbellman.evaluation.result import Status
from jaxbellman.evaluation.traced import solve_traced
from jaxbellman.numerics.arrays import constant, recomputed

_TANGENT_RTOL = 1e-8  # where the caller has given none

Solution = tuple[Float[Array, "B G S"], Float[Array, "B G"]]  # values and returns


def solve(context: Context, batch: Batch) -> Members:
    if not context.is_staged:
        return solve_eagerly(context, batch)
    return attach_derivative(context, batch, solve_traced(*constant((context, batch))))


def attach_derivative(context: Context, batch: Batch, members: Members) -> Members:
    """The same members, known to JAX as the solution of this batch."""
    members = constant(members)
    values, returns = _solution(context, batch, (members.values, members.returns))
    return members._replace(values=values, returns=returns)


@jax.custom_jvp
def _solution(context: Context, batch: Batch, found: Solution) -> Solution:
    return found


@_solution.defjvp
def _differentiate(
    primals: tuple[Context, Batch, Solution], tangents: Any
) -> tuple[Solution, Solution]:
    values, returns = _solution(*primals)
    problem = (primals[:2], tangents[:2], values)
    return (values, returns), (_change_in_values(*problem), _change_in_returns(*problem))


def _change_in_values(problem: tuple[Context, Batch], change: Any, values: Array) -> Array:
    context, batch = problem

    def operator(values: Array) -> Array:
        unpaid = batch._replace(sources=jnp.zeros_like(values[:, :1]))
        return values - backups.of_batch(context, unpaid, values)

    def solve_for(sources: Array, turned: bool) -> Array:
        solved = solve_traced(*constant(_with_sources(context, batch, sources, turned)))
        # A member that is left out gives 0, unless the caller has marked it with NaN.
        skipped = (solved.status >= Status.INVALID_MODEL)[..., None]
        return jnp.where(skipped, 0 * sources, solved.values) * _marks(context, solved)[..., None]

    _, forcing = jax.jvp(functools.partial(backups.of_batch, values=values), problem, change)
    return jax.lax.custom_linear_solve(
        operator,
        forcing,
        solve=lambda _, sources: solve_for(sources, turned=False),
        transpose_solve=lambda _, sources: solve_for(sources, turned=True),
    )


@recomputed
def _change_in_returns(problem: tuple[Context, Batch], change: Any, values: Array) -> Array:
    """Its own rule, since all gammas can then share one source in the transposed solve."""
    context, batch = problem
    initial = jnp.broadcast_to(context.model.initial, (len(values), 1, context.model.n_states))
    visits = solve(*_with_sources(context, batch, initial, turned=True))

    def lagrangian(context: Context, batch: Batch) -> Array:
        gained = backups.weighted(context, batch, values, visits.values)
        return values @ context.model.initial + gained

    return jax.jvp(lagrangian, problem, change)[1] * _marks(context, visits)


def _with_sources(
    context: Context, batch: Batch, sources: Array, turned: bool
) -> tuple[Context, Batch]:
    """The same systems or their transposes, from zero and to a relative tolerance."""
    rtol = context.tolerance.rtol
    relative = context.with_tolerance(jnp.where(rtol > 0, rtol, _TANGENT_RTOL))
    return (
        relative.with_options(transposed=context.options.transposed != turned),
        batch._replace(sources=sources, starts=None),
    )


def _marks(context: Context, solved: Members) -> Float[Array, "B G"]:
    """1, but 0 for a member that is left out and NaN for one that failed."""
    failed = (solved.status != Status.CONVERGED) & context.options.throw
    return jnp.where(solved.status >= Status.INVALID_MODEL, 0, jnp.where(failed, jnp.nan, 1))
