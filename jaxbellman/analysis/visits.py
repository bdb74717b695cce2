"""Where a policy spends its time: occupancy and successor features."""

import dataclasses
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxbellman import inputs
from jaxbellman.errors import InvalidInputError
from jaxbellman.evaluation import call, episodes, tiles
from jaxbellman.evaluation.request import Batch, Context, Members
from jaxbellman.evaluation.result import Evaluation
from jaxbellman.evaluation.settings import Keywords, Settings
from jaxbellman.model import arguments
from jaxbellman.model.mdp import MDP
from jaxbellman.numerics import float64
from jaxbellman.numerics.arrays import AnyArray, has_tracer


def occupancy(mdp: MDP, policy: Any, gamma: Any, **options: Unpack[Keywords]) -> Evaluation:
    """The expected discounted visits to each state from `mdp.initial`, as `values` [*B, *G, S].

    Terminal states have 0. The bound and the tolerance are on the sum of the errors over states.
    """
    return call.run(_occupancy, mdp, policy, gamma, Settings(**options), transposed=True)


def _occupancy(context: Context, batch: Batch) -> Members:
    model, xp = context.model, context.namespace
    sources = xp.broadcast_to(xp.asarray(model.initial), (len(batch.gammas), 1, model.n_states))
    members = episodes.solve(context, batch._replace(sources=sources))
    terminal = context.structure.terminal
    visits = members.values * ~terminal if terminal.any() else members.values
    rewards = tiles.policy_rewards(model, batch.policies)
    paying = visits
    if context.options.near_one:  # endless visits to a state that pays nothing add nothing
        paying = jnp.where(rewards[:, None] == 0, 0, visits)
    return members._replace(values=visits, returns=(paying @ rewards[..., None])[..., 0])


def successor_features(
    mdp: MDP, policy: Any, gamma: Any, features: Any, **options: Unpack[Keywords]
) -> Evaluation:
    """The values [*B, *G, S, D] of D reward functions, given as `features` [S, D] or [S, A, D].

    The identity gives the successor representation. The bound is the largest of the D bounds.
    """
    features = arguments.host_numbers("features", features)
    n_states, n_actions = inputs.model(mdp).available.shape
    width = features.shape[-1] if features.ndim > 1 else 1
    arguments.require_shape("features", features, (n_states, width), (n_states, n_actions, width))
    if width == 0:
        raise InvalidInputError("features has no columns")
    if not has_tracer(features):
        arguments.refuse_any(~np.isfinite(features), "features", features, "it must be finite")
    return call.run(
        _compiled_features, mdp, policy, gamma, Settings(**options), features, trailing=(width,)
    )


def _compiled_features(context: Context, batch: Batch, features: AnyArray) -> Members:
    return float64.call(_features, context, batch, features)


def _features(context: Context, batch: Batch, features: AnyArray) -> Members:
    model = context.model

    def for_feature(feature: AnyArray) -> Members:
        per_pair = jnp.where(model.available, feature.reshape(model.n_states, -1), 0)
        paid = dataclasses.replace(model, rewards=per_pair.astype(float))
        sources = tiles.policy_rewards(paid, batch.policies)[:, None]
        return episodes.solve(context, batch._replace(sources=sources))

    values, returns, *rest = jax.vmap(for_feature, in_axes=-1, out_axes=-1)(features)
    return Members(values, returns, *(part.max(axis=-1) for part in rest))
