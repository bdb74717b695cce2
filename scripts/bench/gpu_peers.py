"""What else a researcher could use on a GPU, in float64. Values stay on the card, as ours do."""

import functools
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from bench.problem import Peer, Problem, Solve

_MOST_DENSE_STATES = 10_000  # on a GPU

_MOST_KRYLOV_STEPS = 2000


def _room() -> int:
    """The floats that a peer's batch may take: enough to fill a card, and few on a CPU."""
    return 2**22 if jax.default_backend() == "cpu" else 2**29


def _matrix_batch(problem: Problem) -> int:
    return max(1, _room() // (16 * problem.n_states**2))


def _backup_batch(problem: Problem) -> int:
    return max(
        1, _room() // (problem.n_states**2 * 4 if problem.is_dense else problem.n_states * 1024)
    )


def _in_batches(
    evaluate: Callable[[np.ndarray, np.ndarray], Any], size: int, join: Callable[..., Any]
) -> Solve:
    return lambda policies, gammas: join(
        [evaluate(policies[i : i + size], gammas) for i in range(0, len(policies), size)]
    )


def _jax_join(parts: list[jax.Array]) -> jax.Array:
    return jnp.concatenate(parts).block_until_ready()


def jax_solve(problem: Problem) -> Solve | None:
    if problem.n_states > _MOST_DENSE_STATES:
        return None

    @jax.jit
    def evaluate(
        transitions: jax.Array, rewards: jax.Array, policies: jax.Array, gammas: jax.Array
    ) -> jax.Array:
        def for_policy(policy: jax.Array) -> jax.Array:
            chain, reward = (
                jnp.einsum("sa,sat->st", policy, transitions),
                (policy * rewards).sum(axis=1),
            )

            def at(gamma: jax.Array) -> jax.Array:
                return jnp.linalg.solve(jnp.eye(len(chain)) - gamma * chain, reward)

            return jax.lax.map(at, gammas) if len(chain) > 2000 else jax.vmap(at)(gammas)

        return jax.vmap(for_policy)(policies)

    model = jax.device_put((problem.dense, problem.rewards))
    return _in_batches(functools.partial(evaluate, *model), _matrix_batch(problem), _jax_join)


def jax_backups(problem: Problem) -> Solve:
    """A vmapped `while_loop` of backups, with P_pi formed once and the usual stopping rule."""
    if problem.is_dense:
        model = (problem.dense, None, problem.rewards)
    else:
        # Each state's successors under any action, padded, with their probabilities by action.
        pattern, mixer = problem.edges
        degrees = np.diff(pattern.indptr)
        state = np.repeat(np.arange(problem.n_states), degrees)
        slot = np.arange(pattern.nnz) - pattern.indptr[state]
        successors = np.zeros((problem.n_states, degrees.max()), np.int32)
        successors[state, slot] = pattern.indices
        entries = mixer.tocoo()
        transitions = np.zeros((problem.n_states, problem.n_actions, degrees.max()))
        transitions[state[entries.row], entries.col % problem.n_actions, slot[entries.row]] = (
            entries.data
        )
        model = (transitions, successors, problem.rewards)

    @jax.jit
    def evaluate(
        transitions: jax.Array,
        successors: Any,
        rewards: jax.Array,
        policies: jax.Array,
        gammas: jax.Array,
    ) -> jax.Array:
        def for_pair(policy: jax.Array, gamma: jax.Array) -> jax.Array:
            chain, reward = (
                jnp.einsum("sa,sat->st", policy, transitions),
                (policy * rewards).sum(axis=1),
            )

            def sweep(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                values = state[0]
                expected = (
                    chain @ values
                    if successors is None
                    else (chain * values[successors]).sum(axis=1)
                )
                new = reward + gamma * expected
                scale = jnp.maximum(jnp.abs(new).max(), jnp.abs(reward).max())
                return new, gamma * jnp.abs(new - values).max() > 1e-8 * (1 - gamma) * scale

            return jax.lax.while_loop(lambda state: state[1], sweep, (reward, jnp.array(True)))[0]

        return jax.vmap(jax.vmap(for_pair, (None, 0)), (0, None))(policies, gammas)

    return _in_batches(
        functools.partial(evaluate, *jax.device_put(model)), _backup_batch(problem), _jax_join
    )


def torch_solve(problem: Problem) -> Solve | None:
    if not importlib.util.find_spec("torch") or problem.n_states > _MOST_DENSE_STATES:
        return None
    import torch

    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    transitions, rewards = (
        torch.tensor(x, device=device) for x in (problem.dense, problem.rewards)
    )
    identity = torch.eye(problem.n_states, dtype=torch.float64, device=device)

    def evaluate(policies: np.ndarray, gammas: np.ndarray) -> Any:
        policy, gamma = torch.from_numpy(policies).to(device), torch.from_numpy(gammas).to(device)
        chains = torch.einsum("bsa,sat->bst", policy, transitions)[:, None]
        reward = (policy * rewards).sum(-1)[:, None, :, None]
        groups = gamma.split(1 if problem.n_states > 2000 else len(gamma))
        systems = (
            torch.addcmul(identity, group[:, None, None], chains, value=-1) for group in groups
        )
        return torch.cat([torch.linalg.solve(system, reward) for system in systems], 1)[..., 0]

    def join(parts: list[Any]) -> Any:
        values = torch.cat(parts)
        values[0, 0, 0].item()  # waits for the card
        return values

    return _in_batches(evaluate, _matrix_batch(problem), join)


def cupy_solver(problem: Problem, name: str, rtol: float | None = None) -> Solve | None:
    if not importlib.util.find_spec("cupy") or (rtol is None and not problem.can_factorise):
        return None
    import cupy
    import cupyx.scipy.sparse as sparse
    import cupyx.scipy.sparse.linalg as linalg

    if not hasattr(linalg, name):
        return None
    method, rewards = getattr(linalg, name), cupy.asarray(problem.rewards)
    if problem.is_dense:
        transitions = cupy.asarray(problem.dense)
    else:
        pattern, mixer = (sparse.csr_matrix(scipy.sparse.csr_matrix(m)) for m in problem.edges)
    keyword = "rtol" if "rtol" in inspect.signature(method).parameters else "tol"

    def for_policy(policy: Any, gammas: np.ndarray) -> Any:
        reward = (policy * rewards).sum(axis=1)
        if problem.is_dense:
            chain = (policy[:, None] @ transitions)[:, 0]
        else:
            chain = sparse.csr_matrix(
                (mixer @ policy.ravel(), pattern.indices, pattern.indptr), pattern.shape
            )

        def at(gamma: float) -> Any:
            if rtol is None:
                return method(
                    sparse.identity(problem.n_states, format="csr") - gamma * chain, reward
                )
            system = linalg.LinearOperator(
                chain.shape, lambda x: x - gamma * (chain @ x), dtype=float
            )
            return method(system, reward, maxiter=_MOST_KRYLOV_STEPS, **{keyword: rtol})[0]

        return cupy.stack([at(float(gamma)) for gamma in gammas])

    def solve(policies: np.ndarray, gammas: np.ndarray) -> Any:
        values = cupy.stack([for_policy(cupy.asarray(policy), gammas) for policy in policies])
        cupy.cuda.Device().synchronize()
        return values

    return solve


PEERS = [
    *(
        Peer(f"cupy {name} {rtol:.0e}", functools.partial(cupy_solver, name=name, rtol=rtol))
        for name in ("cgs", "bicgstab", "gmres")
        for rtol in (1e-8, 1e-10)
    ),
    Peer("cupy spsolve", functools.partial(cupy_solver, name="spsolve")),
    Peer("jnp.linalg.solve", jax_solve, _matrix_batch),
    Peer("torch.linalg.solve", torch_solve, _matrix_batch),
    Peer("vmapped backups", jax_backups, _backup_batch),
]
