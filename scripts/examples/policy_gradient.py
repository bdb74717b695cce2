"""Ascend the exact policy gradient on FrozenLake."""

import jax
import jax.numpy as jnp

import jaxbellman as jb

mdp = jb.from_gymnasium("FrozenLake-v1")


@jax.jit
@jax.value_and_grad
def objective(logits: jax.Array) -> jax.Array:
    return jb.evaluate(mdp, jax.nn.softmax(logits), 0.99).expected_return


logits = jnp.zeros((mdp.n_states, mdp.n_actions))
for step in range(2001):
    value, gradient = objective(logits)
    logits += 20 * gradient
    if step % 1000 == 0:
        print(f"step {step:4}: {value:.2f}")
print(f"optimum:   {jb.optimize(mdp, 0.99).expected_return:.2f}")
