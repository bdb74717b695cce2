"""Judge an off-policy estimate, here from a model fitted to logged steps, by the exact value."""

import numpy as np

import jaxbellman as jb

mdp = jb.problems.garnet(50, seed=1)
target = jb.policies.epsilon_greedy(mdp, jb.optimize(mdp, 0.95).policy, 0.1)
print(f"truth: {jb.evaluate(mdp, target, 0.95).expected_return:.3f}")

# The logging policy is uniform, so each transition is logged in proportion to its state's visits.
state, action, next_state, probability, reward, _ = mdp.transitions()
chances = jb.occupancy(mdp, jb.policies.uniform(mdp), 0.95).values[state] * probability
for n_steps in (10**4, 10**6):
    counts = np.random.default_rng(0).multinomial(n_steps, chances / chances.sum())
    fitted = jb.MDP.from_transitions(
        state, action, next_state, counts + 0.1, reward, normalize=True
    )
    print(f"from {n_steps:>9,} steps: {jb.evaluate(fitted, target, 0.95).expected_return:.2f}")
