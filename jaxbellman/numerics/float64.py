"""Run pure functions in float64, whatever `jax_enable_x64` says, and change no global setting."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray, Tracer
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxbellman.numerics.arrays import AnyArray, has_tracer
from jaxbellman.numerics.scoped import run_scoped

# Binding this returns a tracer exactly when the caller's operations are being staged out.
_probe = Primitive("jaxbellman_probe")
_probe.def_impl(lambda: np.False_)
_probe.def_abstract_eval(lambda: ShapedArray((), np.bool_))
mlir.register_lowering(_probe, mlir.lower_fun(lambda: False, multiple_results=False))


def enabled() -> bool:
    """Whether the caller works in float64 too."""
    return jax.enable_x64.value


def is_traced(*arguments: Any) -> bool:
    """Whether a call with these arguments is part of the caller's own transformation."""
    return has_tracer(arguments) or isinstance(_probe.bind(), Tracer)


def to_device(tree: Any, device: Any = None) -> Any:
    """Concrete JAX arrays of full precision, even while the caller is tracing."""
    with jax.ensure_compile_time_eval(), jax.enable_x64(True):
        return jax.tree.map(
            lambda leaf: leaf if isinstance(leaf, Tracer) else jax.device_put(leaf, device), tree
        )


def for_caller(array: AnyArray) -> AnyArray:
    """An array that is safe in the caller's hands: without x64, a float64 JAX array is not."""
    if enabled():
        return array
    return _narrow(array) if isinstance(array, Tracer) else np.array(array)


def call(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """`function(*arguments, **options)`, compiled and in float64. The options are static.

    Without x64 an eager call returns NumPy arrays, and a traced one returns float32.
    """
    compiled = _compile(function, tuple(options.items()))
    if enabled():
        # JAX may share a NumPy argument's memory, which the caller is free to change afterwards.
        results = compiled(*arguments)
        return results if has_tracer(results) else jax.block_until_ready(results)
    if not is_traced(arguments):
        with jax.enable_x64(True):
            return jax.tree.map(np.array, compiled(*arguments))
    leaves, structure = jax.tree.flatten(to_device(arguments))
    with jax.enable_x64(True):
        outputs = jax.tree.structure(compiled.eval_shape(*structure.unflatten(leaves)))
    return outputs.unflatten(run_scoped(_flatten(compiled, structure), *leaves))


def on_host(function: Callable[..., np.ndarray], shape: tuple[int, ...], *arrays: Any) -> jax.Array:
    """Call a NumPy function from compiled code, for a float64 result of the given shape.

    Floats travel as pairs of 32-bit words: the callback's thread is outside the float64 scope.
    """
    # Flat arrays reach the callback by a plain copy.
    types = [(array.shape, jnp.issubdtype(array.dtype, jnp.floating)) for array in arrays]

    def callback(*received: jax.Array) -> np.ndarray:
        unpacked = [
            (flat.view(np.float64) if is_float else flat).reshape(own_shape)
            for flat, (own_shape, is_float) in zip(map(np.asarray, received), types, strict=True)
        ]
        return np.ravel(function(*unpacked)).view(np.uint32)

    sent = [
        (jax.lax.bitcast_convert_type(array, jnp.uint32) if is_float else array).ravel()
        for array, (_, is_float) in zip(arrays, types, strict=True)
    ]
    words = jax.ShapeDtypeStruct((2 * math.prod(shape),), jnp.uint32)
    result = jax.pure_callback(callback, words, *sent, vmap_method="sequential")
    return jax.lax.bitcast_convert_type(result.reshape(*shape, 2), jnp.float64)


def _narrow(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float32) if array.dtype == jnp.float64 else array


@functools.lru_cache(64)
def _compile(function: Callable[..., Any], options: tuple[tuple[str, Any], ...]) -> Any:
    return jax.jit(functools.partial(function, **dict(options)))


@functools.lru_cache(64)
def _flatten(function: Callable[..., Any], structure: Any) -> Callable[..., list[jax.Array]]:
    def flat(*leaves: jax.Array) -> list[jax.Array]:
        return [_narrow(leaf) for leaf in jax.tree.leaves(function(*structure.unflatten(leaves)))]

    return flat
