"""Find when a queue should speed up, among all pairs of thresholds, and what that gives up."""

import numpy as np

import jaxbellman as jb

mdp = jb.problems.queue(60)
thresholds = np.stack(np.triu_indices(30), axis=-1)
gammas = [0.98, 0.99, 0.999]
result = jb.evaluate(mdp, jb.policies.threshold(mdp, thresholds), gammas)
regret = jb.optimize(mdp, gammas).expected_return - result.expected_return

for column, gamma in enumerate(gammas):
    best = regret[:, column].argmin()
    medium, fast = thresholds[best]
    print(
        f"gamma {gamma}: medium from {medium} jobs, fast from {fast}; "
        f"regret {abs(regret[best, column]):.2f}"
    )
