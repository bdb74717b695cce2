"""One backup of a whole batch, arranged so that its derivatives are fast too."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxbellman.evaluation import planning, tiles
from jaxbellman.evaluation.request import Batch, Context
from jaxbellman.model.chains import ChainForm, Values
from jaxbellman.numerics.arrays import recomputed
from jaxbellman.operators import backup


def of_batch(
    context: Context, batch: Batch, values: Float[Array, "B G S"]
) -> Float[Array, "B G S"]:
    """source + gamma P_pi values."""

    @recomputed
    def for_tile(tile: Batch) -> tuple[Values, None]:
        return _of_tile(context, form, tile, tile.starts), None

    form, size = planning.for_derivatives(context, batch)
    return tiles.over_tiles(for_tile, batch._replace(starts=values), size)[0]


def weighted(
    context: Context, batch: Batch, values: Float[Array, "B G S"], weights: Float[Array, "B G S"]
) -> Float[Array, "B G"]:
    """The same, summed over states with these weights.

    Both arrays are read in the solvers' own tiles, which spares XLA a copy of each.
    """
    form, size = planning.for_derivatives(context, batch)
    tile = size * -(-planning.for_tiles(context, batch).tile // size)

    def for_tile(own: tuple[Batch, list[Values]]) -> Array:
        group, large = own

        @recomputed
        def for_part(indexed: tuple[Batch, Array]) -> Array:
            part, start = indexed
            values, weights = (jax.lax.dynamic_slice_in_dim(x, start, size, 1) for x in large)
            return (weights * _of_tile(context, form, part, values)).sum(axis=0)

        return tiles.map_tiles(for_part, (tiles.to_tiles(group, size), jnp.arange(0, tile, size)))

    groups = jax.tree.map(lambda array: tiles.in_groups(array, tile), batch._replace(starts=None))
    large = [tiles.values_to_tiles(array, tile) for array in (values, weights)]
    sums = tiles.map_tiles(for_tile, (groups, large))
    return sums.reshape(-1, values.shape[1])[: len(values)]


def _of_tile(context: Context, form: ChainForm | None, tile: Batch, values: Values) -> Values:
    model = context.model
    system, _ = tiles.read_system(model, tile, context.options.transposed)
    if form:
        expected = form.build(model, system.policy).expect(values)
    else:
        # A broadcast whose transpose is a matrix product: XLA's sum over the gammas is far slower.
        chances = system.policy.probabilities[..., None] @ jnp.ones((1, values.shape[-1]))
        expected = (chances * model.storage.expect(values)).sum(axis=1)
    return backup(system.source, system.gammas, expected)
