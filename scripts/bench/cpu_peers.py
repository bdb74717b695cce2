"""What else a researcher could use on a CPU, each at its best."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from bench.problem import Peer, Problem, Solve

_MOST_DENSE_STATES = 2000
_MOST_KRYLOV_STEPS = 3000


def _cached_batch(problem: Problem) -> int:
    return max(1, 2**18 // problem.n_states**2)


def batched_numpy(problem: Problem) -> Solve | None:
    if problem.n_states > _MOST_DENSE_STATES:
        return None
    transitions, identity, size = problem.dense, np.eye(problem.n_states), _cached_batch(problem)

    def solve(policies: np.ndarray, gammas: np.ndarray) -> np.ndarray:
        values = np.empty((len(policies), len(gammas), problem.n_states))
        for first in range(0, len(policies), size):
            part = problem.probabilities(policies[first : first + size])
            chains = (part.swapaxes(0, 1) @ transitions).swapaxes(0, 1)
            rewards = np.einsum("bsa,sa->bs", part, problem.rewards)[..., None]
            for index, gamma in enumerate(gammas):
                values[first : first + size, index] = np.linalg.solve(
                    identity - gamma * chains, rewards
                )[..., 0]
        return values

    return solve


def _pair_by_pair(
    problem: Problem, for_chain: Callable[[Any, np.ndarray], Callable[[float], Any]]
) -> Solve:
    """P_pi is built once for each policy."""

    def solve(policies: np.ndarray, gammas: np.ndarray) -> np.ndarray:
        solvers = (for_chain(*problem.chain(policy)) for policy in policies)
        return np.array([[at(gamma) for gamma in gammas] for at in solvers])

    return solve


def _sparse_direct(
    problem: Problem, method: Callable[[Any, np.ndarray], np.ndarray]
) -> Solve | None:
    if not problem.can_factorise or problem.is_dense:
        return None
    identity = scipy.sparse.eye_array(problem.n_states, format="csc")

    def for_chain(chain: Any, rewards: np.ndarray) -> Callable[[float], Any]:
        by_column = chain.tocsc()
        return lambda gamma: method(identity - gamma * by_column, rewards)

    return _pair_by_pair(problem, for_chain)


def _tuned_splu(system: Any, rewards: np.ndarray) -> np.ndarray:
    options = {"SymmetricMode": True}
    return scipy.sparse.linalg.splu(
        system,
        permc_spec="MMD_AT_PLUS_A",
        diag_pivot_thresh=0,
        relax=1,
        panel_size=1,
        options=options,
    ).solve(rewards)


def bicgstab(problem: Problem, rtol: float) -> Solve:
    def for_chain(chain: Any, rewards: np.ndarray) -> Callable[[float], Any]:
        def at(gamma: float) -> np.ndarray:
            system = scipy.sparse.linalg.LinearOperator(
                chain.shape, lambda x: x - gamma * (chain @ x), dtype=float
            )
            with np.errstate(all="ignore"):
                return scipy.sparse.linalg.bicgstab(
                    system, rewards, rtol=rtol, maxiter=_MOST_KRYLOV_STEPS
                )[0]

        return at

    return _pair_by_pair(problem, for_chain)


def _with_sink(chain: Any, rewards: np.ndarray) -> tuple[Any, np.ndarray]:
    """With one more state that takes the mass of ending, for tools that need full rows."""
    ending = np.maximum(1 - chain.sum(axis=1), 0)[:, None]
    full = scipy.sparse.block_array(
        [[scipy.sparse.csr_array(chain), ending], [None, np.ones((1, 1))]], format="csr"
    )
    return full, np.append(rewards, 0)


def quantecon(problem: Problem) -> Solve | None:
    small = problem.n_states <= _MOST_DENSE_STATES
    if not importlib.util.find_spec("quantecon") or not (small or problem.can_factorise):
        return None
    from quantecon.markov import DiscreteDP

    states, actions = np.arange(problem.n_states), np.zeros(problem.n_states, int)

    def for_chain(chain: Any, rewards: np.ndarray) -> Callable[[float], Any]:
        if problem.n_states <= 100 or (small and not problem.can_factorise):
            chain = chain if problem.is_dense else chain.toarray()
        program = DiscreteDP(rewards, chain, 0.5, states, actions)

        def at(gamma: float) -> np.ndarray:
            program.beta = gamma
            return program.evaluate_policy(actions)

        return at

    return _pair_by_pair(problem, for_chain)


def mdpsolver(problem: Problem) -> Solve | None:
    if not importlib.util.find_spec("mdpsolver"):
        return None
    from mdpsolver import model

    def for_chain(chain: Any, rewards: np.ndarray) -> Callable[[float], Any]:
        chain, rewards = (
            _with_sink(chain, rewards)
            if chain.sum(axis=1).min() < 1 - 1e-9
            else (scipy.sparse.csr_array(chain), rewards)
        )
        rows = {
            "tranMatProbs": [[row.tolist()] for row in np.split(chain.data, chain.indptr[1:-1])],
            "tranMatColumns": [
                [row.tolist()] for row in np.split(chain.indices, chain.indptr[1:-1])
            ],
            "rewards": rewards[:, None].tolist(),
        }

        def at(gamma: float) -> list[float]:
            program = model()
            program.mdp(discount=float(gamma), **rows)
            program.solve(tolerance=1e-8 * max(np.abs(rewards).max(), 1e-300))
            return program.getValueVector()[: problem.n_states]

        return at

    return _pair_by_pair(problem, for_chain)


def jaxdp(problem: Problem) -> Solve | None:
    if not importlib.util.find_spec("jaxdp") or problem.n_states > _MOST_DENSE_STATES:
        return None
    from jaxdp import MDP, policy_eval

    n_states, n_actions = problem.rewards.shape
    transition = np.zeros((n_actions, n_states + 1, n_states + 1))  # [a, s', s], with a sink
    transition[:, :-1, :-1] = problem.dense.transpose(1, 2, 0)
    transition[:, -1] = np.maximum(1 - transition.sum(axis=1), 0)
    reward = np.broadcast_to(
        np.pad(problem.rewards.T, ((0, 0), (0, 1)))[..., None], transition.shape
    )
    states = np.eye(n_states + 1)
    with jax.enable_x64(True):
        mdp = MDP(
            transition=jnp.array(transition),
            reward=jnp.array(reward),
            initial=jnp.array(states[0]),
            terminal=jnp.array(states[-1]),
        )

    @jax.jit
    def evaluate(mdp: Any, policies: jax.Array, gammas: jax.Array) -> jax.Array:
        def for_policy(policy: jax.Array) -> jax.Array:
            padded = jnp.pad(policy.T, ((0, 0), (0, 1)), mode="edge")
            return jax.lax.map(lambda gamma: policy_eval.v(mdp, padded, gamma)[:-1], gammas)

        return jax.lax.map(for_policy, policies, batch_size=_cached_batch(problem))

    def solve(policies: np.ndarray, gammas: np.ndarray) -> np.ndarray:
        chex.disable_asserts()  # its value assertions cannot be compiled
        try:
            with jax.enable_x64(True):
                return np.asarray(evaluate(mdp, problem.probabilities(policies), gammas))
        finally:
            chex.enable_asserts()

    return solve


# Likely winners come first, since a peer far behind the best so far is cut short.
PEERS = [
    Peer("numpy.linalg.solve", batched_numpy, _cached_batch),
    Peer("scipy splu", functools.partial(_sparse_direct, method=_tuned_splu)),
    Peer("scipy spsolve", functools.partial(_sparse_direct, method=scipy.sparse.linalg.spsolve)),
    *(
        Peer(f"scipy bicgstab {rtol:.0e}", functools.partial(bicgstab, rtol=rtol))
        for rtol in (1e-7, 1e-8, 1e-9, 1e-11)
    ),
    Peer("jaxdp", jaxdp, _cached_batch),
    Peer("quantecon", quantecon),
    Peer("mdpsolver", mdpsolver),
]
