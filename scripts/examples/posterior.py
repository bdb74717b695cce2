"""Evaluate two policies on a thousand models drawn from a Dirichlet posterior."""

import jax
import numpy as np

import jaxbellman as jb

rng = np.random.default_rng(0)
counts = rng.poisson(2, size=(5, 2, 5))  # of observed (state, action, next state)
rewards = rng.random((5, 2))
weights = rng.gamma(1 + counts, size=(1000, *counts.shape))
policies = np.array([[0] * 5, [1] * 5])


def returns_in(weights: jax.Array) -> jax.Array:
    mdp = jb.MDP.from_dense(weights, rewards, normalize=True)
    return jb.evaluate(mdp, policies, 0.9).expected_return


returns = np.asarray(jax.jit(jax.vmap(returns_in))(weights))
for action, (low, high) in enumerate(np.quantile(returns, [0.05, 0.95], axis=0).T):
    print(f"always action {action}: 90% between {low:.2f} and {high:.2f}")
