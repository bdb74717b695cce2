"""The obvious NumPy or SciPy way to do each of the library's jobs, for a model with no episodes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.signal
import scipy.sparse
import scipy.sparse.linalg
import scipy.special

import jaxbellman as jb
from bench.problem import Problem


class Plain:
    def __init__(self, mdp: jb.MDP, policies: np.ndarray, gammas: np.ndarray) -> None:
        problem = Problem(mdp)
        self.policies, self.gammas, self.rewards = policies, gammas, problem.rewards
        self.n_states, self.n_actions = self.rewards.shape
        self.is_dense = self.n_states <= 1000
        self.matrix = problem.dense.reshape(-1, self.n_states) if self.is_dense else problem.matrix
        # A sparse LU of a random graph would not finish.
        self.can_factorise = self.n_states <= 10_000
        self.rows = mdp.transitions()

    def chain(self, policy: np.ndarray) -> Any:
        if self.is_dense:
            return np.einsum("sa,sat->st", policy, self.matrix.reshape(*policy.shape, -1))
        starts = np.arange(0, policy.size + 1, self.n_actions)
        return (
            scipy.sparse.csr_array((policy.ravel(), np.arange(policy.size), starts)) @ self.matrix
        )

    def solve(self, chain: Any, gamma: float, source: np.ndarray) -> np.ndarray:
        if self.is_dense:
            return np.linalg.solve(np.eye(len(chain)) - gamma * chain, source)
        system = scipy.sparse.eye_array(chain.shape[0]) - gamma * chain
        if self.can_factorise:
            return scipy.sparse.linalg.spsolve(system.tocsc(), source)
        # From zero, BiCGStab breaks down on a uniform source.
        options = {"rtol": 1e-10, "x0": np.random.default_rng(0).random(self.n_states) / 1e5}
        return np.apply_along_axis(
            lambda column: scipy.sparse.linalg.bicgstab(system, column, **options)[0], 0, source
        )

    def for_all(self, compute: Callable[..., Any]) -> np.ndarray:
        """`compute(chain, r_pi, gamma, policy)` for each policy and gamma."""
        results = []
        for policy in self.policies:
            chain, rewards = self.chain(policy), (policy * self.rewards).sum(axis=1)
            results.append([compute(chain, rewards, gamma, policy) for gamma in self.gammas])
        return np.array(results)

    def q(self, values: np.ndarray) -> np.ndarray:
        expected = values.reshape(-1, self.n_states) @ self.matrix.T
        return self.rewards + self.gammas[:, None, None] * expected.reshape(*values.shape, -1)

    def average(self, q: np.ndarray) -> np.ndarray:
        return np.einsum("bsa,bgsa->bgs", self.policies, q)

    def dense_chain(self) -> np.ndarray:
        chain = self.chain(self.policies[0])
        return chain if self.is_dense else chain.toarray()

    def iterate(self, steps: int) -> np.ndarray:
        def history(chain: Any, rewards: np.ndarray, gamma: float, _: Any) -> list[np.ndarray]:
            values = [np.zeros(self.n_states)]
            for _ in range(steps):
                values.append(rewards + gamma * (chain @ values[-1]))
            return values

        return self.for_all(history)

    def iterate_in_place(self, steps: int) -> np.ndarray:
        def history(chain: Any, rewards: np.ndarray, gamma: float, _: Any) -> list[np.ndarray]:
            if self.is_dense:
                lower, upper = np.eye(len(chain)) - gamma * np.tril(chain, -1), np.triu(chain)
                solve = scipy.linalg.solve_triangular
            else:
                lower = scipy.sparse.eye_array(self.n_states) - gamma * scipy.sparse.tril(chain, -1)
                upper, solve = scipy.sparse.triu(chain), scipy.sparse.linalg.spsolve_triangular
            values = [np.zeros(self.n_states)]
            for _ in range(steps):
                values.append(solve(lower, rewards + gamma * (upper @ values[-1]), lower=True))
            return values

        return self.for_all(history)

    def discounted_return(self, rewards: np.ndarray) -> np.ndarray:
        backward = [scipy.signal.lfilter([1], [1, -g], rewards[:, ::-1]) for g in self.gammas]
        return np.stack(backward, axis=1)[..., ::-1]

    def finite(self, horizon: int) -> np.ndarray:
        def back_up(chain: Any, rewards: np.ndarray, gamma: float, _: Any) -> np.ndarray:
            values = rewards
            for _ in range(horizon - 1):
                values = rewards + gamma * (chain @ values)
            return values

        return self.for_all(back_up)

    def values(self) -> np.ndarray:
        return self.for_all(lambda chain, rewards, gamma, _: self.solve(chain, gamma, rewards))

    def occupancy(self) -> np.ndarray:
        start = np.full(self.n_states, 1 / self.n_states)
        return self.for_all(lambda chain, _, gamma, __: self.solve(chain.T, gamma, start))

    def successor_features(self, features: np.ndarray) -> np.ndarray:
        return self.for_all(lambda chain, _, gamma, __: self.solve(chain, gamma, features))

    def variance(self) -> np.ndarray:
        def for_one(chain: Any, rewards: np.ndarray, gamma: float, policy: Any) -> np.ndarray:
            values = self.solve(chain, gamma, rewards)
            later = (self.matrix @ values).reshape(policy.shape)
            source = (policy * (self.rewards**2 + 2 * gamma * self.rewards * later)).sum(axis=1)
            return self.solve(chain, gamma**2, source) - values**2

        return self.for_all(for_one)

    def bias(self) -> np.ndarray:
        """For chains with one closed class: the gain takes the place of the first state's bias."""

        def for_one(policy: np.ndarray) -> np.ndarray:
            chain, first = self.chain(policy), np.eye(1, self.n_states)
            ones = np.ones((self.n_states, 1))
            if not self.is_dense:
                first, ones = scipy.sparse.csr_array(first), scipy.sparse.csr_array(ones)
            pinned = chain - ones @ first
            relative = self.solve(pinned, 1, (policy * self.rewards).sum(axis=1))
            shares = self.solve(pinned.T, 1, np.eye(1, self.n_states)[0])
            return relative - shares @ relative

        return np.array([for_one(policy) for policy in self.policies])

    def optimum(self) -> np.ndarray:
        def for_gamma(gamma: float) -> np.ndarray:
            actions = self.rewards.argmax(axis=1)
            while True:
                pairs = np.arange(self.n_states) * self.n_actions + actions
                values = self.solve(self.matrix[pairs], gamma, self.rewards.ravel()[pairs])
                q = self.rewards + gamma * (self.matrix @ values).reshape(self.rewards.shape)
                if (q.max(axis=1) - values).max() < 1e-7:
                    return values
                actions = q.argmax(axis=1)

        return np.array([for_gamma(gamma) for gamma in self.gammas])

    def finite_optimum(self, horizon: int) -> np.ndarray:
        values, policy = np.zeros((len(self.gammas), self.n_states)), []
        for _ in range(horizon):
            q = self.q(values)
            values = q.max(axis=-1)
            policy.append(q.argmax(axis=-1))
        return values

    def rank(self, returns: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        lows, highs = np.sort(returns - bounds, axis=0), returns + bounds
        below = [
            np.searchsorted(*columns, "right") for columns in zip(lows.T, highs.T, strict=True)
        ]
        return 1 + len(returns) - np.stack(below, axis=1)

    def crossings(self, pair: np.ndarray) -> np.ndarray:
        """Of two deterministic policies: a scan of the same 256 gammas, then Brent's method."""
        rows = np.arange(self.n_states) * self.n_actions + pair
        problems = [(self.matrix[own], self.rewards.ravel()[own]) for own in rows]

        def lead(gamma: float) -> float:
            first, second = (self.solve(chain, gamma, paid).mean() for chain, paid in problems)
            return first - second

        grid = scipy.special.expit(np.linspace(-7, scipy.special.logit(0.99999), 256))
        (changes,) = np.nonzero(np.diff([lead(gamma) > 0 for gamma in grid]))
        return np.array([scipy.optimize.brentq(lead, *grid[k : k + 2]) for k in changes])

    def sampler(self) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
        rows, rng = self.rows, np.random.default_rng(0)
        running_sum = np.cumsum(self.policies[0][rows.state, rows.action] * rows.probability)

        def sample(states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            chosen = np.searchsorted(running_sum[:-1], states + rng.random(states.shape))
            return rows.next_state[chosen], rows.reward[chosen]

        return sample

    def monte_carlo(self, gamma: float, n_episodes: int) -> np.ndarray:
        sample, states = self.sampler(), np.tile(np.arange(self.n_states), (n_episodes, 1))
        returns, weight = np.zeros(states.shape), 1.0
        while weight > 1e-6:
            states, rewards = sample(states)
            returns, weight = returns + weight * rewards, weight * gamma
        return returns.mean(axis=0)

    def td0(self, gamma: float, n_steps: int, step_size: float) -> np.ndarray:
        sample, values = self.sampler(), np.zeros(self.n_states)
        for _ in range(n_steps):
            next_states, rewards = sample(np.arange(self.n_states))
            values += step_size * (rewards + gamma * values[next_states] - values)
        return values
