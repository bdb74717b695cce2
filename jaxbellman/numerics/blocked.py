"""Dense products whose rounding error does not grow with the length of a row."""

import jax
import jax.numpy as jnp

from jaxbellman.numerics.arrays import power_of_two_below


def blocked_product(matrix: jax.Array, operand: jax.Array) -> jax.Array:
    """`matrix @ operand`, added up one block of columns at a time."""
    block = _block(matrix.shape[-1])
    n_blocks, rest = divmod(matrix.shape[-1], block)
    if n_blocks < 2:
        return matrix @ operand

    def add_block(index: jax.Array, product: jax.Array) -> jax.Array:
        start = rest + index * block
        columns = jax.lax.dynamic_slice_in_dim(matrix, start, block, axis=-1)
        rows = jax.lax.dynamic_slice_in_dim(operand, start, block, axis=-2)
        # The barrier keeps XLA from folding the running sum into the product's own accumulator.
        return product + jax.lax.optimization_barrier(columns @ rows)

    first = jnp.matmul(matrix[..., :rest], operand[..., :rest, :])
    return jax.lax.fori_loop(0, n_blocks, add_block, first)


def rows_times(rows: jax.Array, matrix: jax.Array, blocked: bool) -> jax.Array:
    """`rows @ matrix`. If `rows` is a transpose, XLA would rather transpose the large matrix."""
    multiply, barrier = blocked_product if blocked else jnp.matmul, jax.lax.optimization_barrier
    return barrier(multiply(barrier(rows), matrix))


def blocked_roundings(length: int) -> int:
    block = _block(length)
    return length if length < 2 * block else block + length // block + 1


def _block(length: int) -> int:
    return max(128, power_of_two_below(length**0.5))
