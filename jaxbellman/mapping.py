"""Check the arguments of an operator for one member, then vmap and compile it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxbellman import inputs
from jaxbellman.errors import InvalidInputError
from jaxbellman.model import arguments
from jaxbellman.model.mdp import MDP, tables_of
from jaxbellman.model.policy import is_valid, read_policy
from jaxbellman.numerics import float64
from jaxbellman.numerics.arrays import AnyArray
from jaxbellman.numerics.batching import in_parts, outgrows_cache, vmap_leading

_WORTH_SHARING = 64  # a dense model that is this many times a member's size is best read once

Operator = Callable[..., Array]


class _Mapped(NamedTuple):
    operator: Operator
    ranks: tuple[int, ...]  # of one member's gamma, values and perhaps policy
    floats: int  # the room that one member needs


def with_policies(
    operator: Operator,
    mdp: MDP,
    policy: Any,
    gamma: Any,
    values: Any,
    name: str,
    *extra: Any,
    per_action: bool = False,
    floats: int = 0,
) -> AnyArray:
    """`operator(model, policy, gamma, values, *extra)` for every policy at every gamma.

    `floats` is the room that each of those needs, besides that of q.
    """
    (policy, shape), gamma = inputs.policies(mdp, policy), inputs.gammas(gamma)
    batch = (*shape, *gamma.shape)
    values = inputs.values(mdp, name, values, batch, per_action)
    ranks = (0, 1 + per_action, policy.ndim - len(shape))
    mapped = _Mapped(operator, ranks, floats + mdp.structure.available.size)
    is_traced = float64.is_traced(mdp, policy, gamma, values)
    if is_traced or 0 in batch:
        inputs.check_policies(mdp, policy)

    def compute(*arrays: AnyArray) -> AnyArray:
        result, valid = float64.call(_vmapped, mdp.operand, extra, *arrays, mapped=mapped)
        # Compiled code finds a fault several times sooner than NumPy, which can name it.
        if not is_traced and not np.asarray(valid).all():
            inputs.check_policies(mdp, policy)
        return result

    policies = policy.reshape((*shape, *(1,) * gamma.ndim, *policy.shape[len(shape) :]))
    return _run(compute, mdp, mapped, batch, gamma, values, policies)


def without_policies(operator: Operator, mdp: MDP, gamma: Any, values: Any) -> AnyArray:
    """`operator(model, gamma, values)`, with gamma broadcast against the batch of values."""
    gamma, values = inputs.gammas(gamma), arguments.numbers("values", values)
    try:
        batch = np.broadcast_shapes(gamma.shape, values.shape[:-1])
    except ValueError:
        raise InvalidInputError(
            f"gamma has shape {gamma.shape}, which does not broadcast against the leading axes of "
            f"values, {values.shape[:-1]}"
        ) from None
    values = inputs.values(mdp, "values", values, batch)
    mapped = _Mapped(operator, (0, 1), mdp.structure.available.size)

    def compute(*arrays: AnyArray) -> AnyArray:
        return float64.call(_vmapped, mdp.operand, (), *arrays, mapped=mapped)[0]

    return _run(compute, mdp, mapped, batch, gamma, values)


def _run(
    compute: Operator, mdp: MDP, mapped: _Mapped, batch: tuple[int, ...], *arrays: AnyArray
) -> AnyArray:
    if (
        outgrows_cache(batch, mapped.floats)
        and mdp.structure.mixed_form().work.multiplied < _WORTH_SHARING * mapped.floats
        and not float64.is_traced(mdp, arrays)
    ):
        return in_parts(compute, mapped.ranks, *arrays, floats=mapped.floats)
    return compute(*arrays)


def _vmapped(operand: Any, extra: Any, *arrays: Array, mapped: _Mapped) -> tuple[Array, Any]:
    """The results, which are NaN where the input is not valid, and whether each policy is."""
    model = tables_of(operand)

    def for_one(gamma: Array, values: Array, raw: Array | None = None) -> tuple[Array, Any]:
        gamma *= jnp.where(model.valid & (gamma >= 0) & (gamma <= 1), 1, jnp.nan)
        values = values.astype(jnp.float64)
        if raw is None:
            return mapped.operator(model, gamma, values), None
        policy, defect = read_policy(model, raw)
        gamma *= jnp.where(valid := is_valid(defect, raw), 1, jnp.nan)
        return mapped.operator(model, policy, gamma, values, *extra), valid

    return vmap_leading(for_one, mapped.ranks, *arrays, floats=mapped.floats)
