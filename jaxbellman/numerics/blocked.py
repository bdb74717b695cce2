"""Dense products whose rounding error does not grow with the length of a row."""

import jax
import jax.numpy as jnp

_BLOCK = 128


def blocked_product(matrix: jax.Array, operand: jax.Array) -> jax.Array:
    """`matrix @ operand`, added up one block of columns at a time."""
    n_blocks, rest = divmod(matrix.shape[-1], _BLOCK)
    if n_blocks < 2:
        return matrix @ operand

    def add_block(index: jax.Array, product: jax.Array) -> jax.Array:
        start = rest + index * _BLOCK
        columns = jax.lax.dynamic_slice_in_dim(matrix, start, _BLOCK, axis=-1)
        rows = jax.lax.dynamic_slice_in_dim(operand, start, _BLOCK, axis=-2)
        # The barrier keeps XLA from folding the running sum into the product's own accumulator.
        return product + jax.lax.optimization_barrier(columns @ rows)

    first = jnp.matmul(matrix[..., :rest], operand[..., :rest, :])
    return jax.lax.fori_loop(0, n_blocks, add_block, first)


def blocked_roundings(length: int) -> int:
    return length if length < 2 * _BLOCK else _BLOCK + length // _BLOCK + 1
