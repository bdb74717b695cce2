"""Solve a batch inside a trace. The caller's vmap becomes a larger batch, planned as a whole."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxbellman.evaluation import planning
from jaxbellman.evaluation.request import Batch, Context, Members
from jaxbellman.evaluation.tiles import solve_batch


@jax.custom_batching.custom_vmap
def solve_traced(context: Context, batch: Batch) -> Members:
    # The barrier keeps XLA from spending minutes on folding a large model into constants.
    # Leaf by leaf, it still lets XLA merge the solve that `scoped` repeats in a derivative.
    model, plan = jax.tree.map(
        jax.lax.optimization_barrier, (context.model, planning.for_tiles(context, batch))
    )
    values, summary = solve_batch(model, plan, context.limits, batch)
    return Members(values, *jnp.moveaxis(summary, -1, 0))


@solve_traced.def_vmap
def _solve_many(size: int, mapped: Any, context: Context, batch: Batch) -> tuple[Members, Members]:
    varying = {name for name, flag in mapped[1]._asdict().items() if flag}
    if any(jax.tree.leaves(mapped[0])):
        members = _over_models(mapped, context, batch)
    elif varying == {"gammas"} and batch.sources is None and batch.starts is None:
        members = _as_more_gammas(
            size, context, batch._replace(gammas=jnp.moveaxis(batch.gammas, 0, -1))
        )
    elif (
        varying == {"sources"} and batch.sources is not None and _can_reuse_factors(context, batch)
    ):
        n_policies, n_gammas = batch.gammas.shape
        sources = jnp.broadcast_to(
            batch.sources, (size, n_policies, n_gammas, context.model.n_states)
        )
        wider = batch._replace(
            gammas=jnp.repeat(batch.gammas[..., None], size, axis=-1),
            sources=jnp.moveaxis(sources, 0, 2).reshape(n_policies, n_gammas * size, -1),
        )
        members = _as_more_gammas(
            size, context.with_options(repeats=context.options.repeats * size), wider
        )
    else:
        members = _as_more_policies(size, mapped[1], context, batch)
    return members, Members(*[True] * len(members))


def _as_more_policies(size: int, mapped: Batch, context: Context, batch: Batch) -> Members:
    def fold(is_mapped: bool, array: jax.Array) -> jax.Array:
        array = array if is_mapped else jnp.broadcast_to(array, (size, *array.shape))
        return array.reshape(-1, *array.shape[2:])

    members = solve_traced(context, jax.tree.map(fold, mapped, batch))
    return jax.tree.map(lambda array: array.reshape(size, -1, *array.shape[1:]), members)


def _as_more_gammas(size: int, context: Context, batch: Batch) -> Members:
    """For gammas [B, G, size]."""
    shape = batch.gammas.shape
    members = solve_traced(context, batch._replace(gammas=batch.gammas.reshape(shape[0], -1)))
    return jax.tree.map(
        lambda array: jnp.moveaxis(array.reshape(*shape, *array.shape[2:]), 2, 0), members
    )


def _can_reuse_factors(context: Context, batch: Batch) -> bool:
    """Sweeps share work across gammas instead, which many sources for each would spoil."""
    single = batch._replace(sources=batch.sources[0])
    return batch.starts is None and (
        batch.gammas.shape[1] == 1 or not planning.expects_sweeps(context, single)
    )


def _over_models(mapped: Any, context: Context, batch: Batch) -> Members:
    """A few models at a time, so that their working memory stays in the cache."""
    flags, (leaves, structure) = jax.tree.leaves(mapped), jax.tree.flatten((context, batch))

    def solve_one(varying: list[jax.Array]) -> Members:
        own = iter(varying)
        arguments = [next(own) if flag else leaf for flag, leaf in zip(flags, leaves, strict=True)]
        return solve_traced.fun(*structure.unflatten(arguments))

    varying = [leaf for flag, leaf in zip(flags, leaves, strict=True) if flag]
    n_members = batch.gammas.shape[-2] * batch.gammas.shape[-1]
    room = planning.hardware_of(context.options.device).tile_bytes // 128
    at_once = room // (n_members * context.structure.n_states)
    return jax.lax.map(solve_one, varying, batch_size=at_once if at_once > 1 else None)
