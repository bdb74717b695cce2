"""A flat batch of linear systems x = source + gamma P_pi x, as the inner layers see it."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxbellman.model.mdp import tables_of
from jaxbellman.model.structure import Structure
from jaxbellman.model.tables import Tables
from jaxbellman.numerics.arrays import AnyArray, has_tracer, namespace, pytree, static
from jaxbellman.solvers.job import Shape


@dataclasses.dataclass(frozen=True)
class Options:
    method: str
    device: Any
    throw: bool = True
    traced: bool = False  # by the caller, so that a failure cannot be raised
    narrow: bool = False  # the caller will get float32
    keep_on_device: bool = False  # values are to stay on a GPU
    transposed: bool = False  # solve x = source + gamma P_pi^T x instead
    repeats: int = 1  # how often each gamma comes in a row
    horizon: int | None = None  # the steps whose rewards count, if not all do
    near_one: bool = False  # some gamma may be so near 1 that episode lengths are needed


class Tolerance(NamedTuple):
    rtol: Array
    atol: Array
    max_steps: Array

    @staticmethod
    def of(packed: Float[AnyArray, "3"]) -> "Tolerance":
        return Tolerance(packed[0], packed[1], packed[2].astype(jnp.int32))

    def allows(self, scale: Array) -> Array:
        return self.atol + self.rtol * scale

    def is_met(self, error: Array, scale: Array) -> Array:
        return (error <= self.allows(scale)) & jnp.isfinite(error)


@pytree
class Context:
    """What all systems of a batch have in common."""

    model: Tables
    limits: Float[AnyArray, "3"]  # the tolerance as one array, which is quicker to pass
    structure: Structure = static()
    options: Options = static()

    @staticmethod
    def of(operand: Any, tolerance: tuple[Any, ...], structure: Any, options: Options) -> "Context":
        limits = namespace(*tolerance).array(tolerance, float)
        return Context(tables_of(operand), limits, structure, options)

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance.of(self.limits)

    @property
    def is_staged(self) -> bool:
        """Whether this is inside compiled code, be it the caller's or the library's own."""
        return has_tracer(self.limits)

    @property
    def namespace(self) -> Any:
        return namespace(self.limits)

    def with_options(self, **changes: Any) -> "Context":
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **changes))

    def with_tolerance(self, rtol: Any, atol: Any = 0.0) -> "Context":
        xp = namespace(self.limits, rtol, atol)
        return dataclasses.replace(self, limits=xp.stack([rtol, atol, self.limits[2]]))


class Batch(NamedTuple):
    policies: AnyArray  # [B, S, A] or [B, S]
    gammas: Float[AnyArray, "B G"]  # NaN for a member that is to be left out
    sources: AnyArray = None  # [B, #G, S]; r_pi by default
    starts: AnyArray = None  # [B, G, S]
    acts: Bool[AnyArray, "B S"] | None = None  # elsewhere the episode ends
    horizons: Float[AnyArray, "B"] | None = None  # bounds on the expected length of an episode

    def shape(self, options: Options) -> Shape:
        return Shape(
            *self.gammas.shape,
            deterministic=self.policies.ndim == 2,
            stops=self.acts is not None,
            shared_source=self.starts is None
            and (self.sources is None or self.sources.shape[1] == 1),
            transposed=options.transposed,
            repeats=options.repeats,
        )


class Members(NamedTuple):
    values: Float[AnyArray, "B G S"]
    returns: Float[AnyArray, "B G"]
    error: Float[AnyArray, "B G"]
    scale: Float[AnyArray, "B G"]
    horizon: Float[AnyArray, "B G"]  # the bound on the discounted length of an episode
    status: Int[AnyArray, "B G"]
    steps: Int[AnyArray, "B G"]
