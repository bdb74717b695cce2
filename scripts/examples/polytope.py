"""The values of all policies fill a polytope, and deterministic policies reach its extremes."""

import jaxbellman as jb

mdp = jb.problems.random_dense(n_states=2, n_actions=3, seed=4)
inside = jb.evaluate(mdp, jb.policies.dirichlet(mdp, 100_000), 0.9).values
corners = jb.evaluate(mdp, jb.policies.all_deterministic(mdp), 0.9).values

for name, values in (("stochastic", inside), ("deterministic", corners)):
    print(f"{len(values):>6} {name:13} from {values.min(0).round(1)} to {values.max(0).round(1)}")
