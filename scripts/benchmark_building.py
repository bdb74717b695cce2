"""Time the making of models and policies beside the obvious way to do it in NumPy or SciPy."""

import bench  # noqa: F401  (sets the environment first)

# isort: split
import functools
from collections.abc import Callable, Iterator
from typing import Any

import cyclopts
import numpy as np
import scipy.sparse
import scipy.special
from bench import plain_building as plain
from bench import report, timing

import jaxbellman as jb

Case = tuple[str, Callable[..., Any], Callable[..., Any], tuple[Any, ...]]
N_ACTIONS, N_OUTCOMES = 5, 4
# The states of a dense model, those of a sparse one, and the number of policies
SIZES = {"small": (12, 30, 3), "medium": (400, 20_000, 8), "large": (1_800, 400_000, 8)}


def dense_cases(n_states: int, rng: np.random.Generator) -> Iterator[Case]:
    """A name, our function, the plain one, and the arguments of both."""
    dense = rng.dirichlet(np.ones(n_states), (n_states, N_ACTIONS))
    rewards = rng.random(dense.shape[:2])
    yield "from_dense", jb.MDP.from_dense, plain.normalised, (dense, rewards)
    prices = rng.random(dense.shape)
    yield "from_dense, r per outcome", jb.MDP.from_dense, plain.normalised, (dense, prices)
    by_action = functools.partial(jb.MDP.from_dense, layout="ass")
    first, priced = (np.ascontiguousarray(array.swapaxes(0, 1)) for array in (dense, prices))
    yield (
        "from_dense, ass",
        by_action,
        lambda p, r: plain.normalised(p.swapaxes(0, 1), r),
        (first, rewards),
    )
    yield (
        "from_dense, ass, r per outcome",
        by_action,
        lambda p, r: plain.normalised(p.swapaxes(0, 1), r.swapaxes(0, 1)),
        (first, priced),
    )
    zeros = rng.multinomial(N_OUTCOMES, np.ones(n_states) / n_states, rewards.shape) / N_OUTCOMES
    yield "from_dense, mostly zeros", jb.MDP.from_dense, plain.from_mostly_zeros, (zeros, rewards)


def sparse_cases(n_states: int, rng: np.random.Generator) -> Iterator[Case]:
    shape = (n_states, N_ACTIONS, N_OUTCOMES)
    successors = rng.integers(n_states, size=shape)
    weights = rng.dirichlet(np.ones(N_OUTCOMES), shape[:2])
    rewards, prices = rng.random(shape[:2]), rng.random(shape)
    both = jb.MDP.from_successors, plain.from_successors
    yield "from_successors", *both, (successors, weights, rewards)
    yield "from_successors, r per outcome", *both, (successors, weights, prices)

    even = plain.from_successors(successors, weights, rewards)[0]
    yield "from_sparse", jb.MDP.from_sparse, plain.from_sparse, (even, rewards)
    uneven = np.where(weights < 0.1, 0, weights)
    uneven /= uneven.sum(axis=2, keepdims=True)
    matrix = plain.from_successors(successors, uneven, rewards)[0]
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    yield "from_sparse, uneven rows", jb.MDP.from_sparse, plain.from_sparse, (matrix, rewards)
    yield (
        "from_sparse, a few long rows",
        jb.MDP.from_sparse,
        plain.from_sparse,
        (with_long_rows(matrix, rng), rewards),
    )
    blocks = [matrix[action::N_ACTIONS] for action in range(N_ACTIONS)]
    yield "from_sparse, list", jb.MDP.from_sparse, plain.from_blocks, (blocks, rewards)
    priced = blocks, [block.sqrt() for block in blocks]
    yield "from_mdptoolbox, r per outcome", jb.from_mdptoolbox, plain.from_priced_blocks, priced

    rows = jb.MDP.from_successors(successors, uneven, prices).transitions()[:5]
    both = jb.MDP.from_transitions, plain.from_transitions
    yield "from_transitions", *both, rows
    order = rng.permutation(len(rows[0]))
    yield "from_transitions, shuffled", *both, tuple(column[order] for column in rows)

    def step(state: Any, action: Any, k: Any) -> tuple[Any, ...]:
        return (31 * state + 7 * action + k) % n_states, (k + 1) / 10, state % 3 - k / 4, False

    yield "from_function", jb.MDP.from_function, plain.from_function, (step, *shape)
    given = [(successors, weights, rewards + k) for k in range(3)]
    ours = [jb.MDP.from_successors(*parts) for parts in given]
    theirs = [plain.from_successors(*parts) for parts in given]
    yield "transitions", ours[0].transitions, lambda: plain.transitions(*theirs[0]), ()
    yield "stack", lambda: jb.stack(ours), lambda: plain.stack(theirs), ()


def with_long_rows(matrix: Any, rng: np.random.Generator) -> Any:
    """The last 20 lead to every fourth state."""
    weights = rng.random((20, matrix.shape[1])) * (np.arange(matrix.shape[1]) % 4 == 0)
    long = scipy.sparse.csr_array(weights / weights.sum(axis=1, keepdims=True))
    return scipy.sparse.vstack([matrix[:-20], long], "csr")


def policy_cases(n_states: int, count: int, rng: np.random.Generator) -> Iterator[Case]:
    mdp, partial = jb.problems.garnet(n_states, N_ACTIONS, 1), functools.partial
    available, q = mdp.available, rng.random((count, n_states, N_ACTIONS))
    yield "uniform", partial(jb.policies.uniform, mdp), partial(plain.uniform, available), ()
    yield "one_hot", jb.policies.one_hot, plain.one_hot, (q.argmax(axis=-1), N_ACTIONS)
    ours, theirs = (
        partial(jb.policies.epsilon_greedy, mdp),
        partial(plain.epsilon_greedy, available),
    )
    yield "epsilon_greedy", ours, theirs, (q, 0.1)
    yield (
        "softmax",
        partial(jb.policies.softmax, mdp),
        lambda q, t: scipy.special.softmax(np.where(available, q / t, -np.inf), axis=-1),
        (q, 0.5),
    )
    yield "mixture", jb.policies.mixture, lambda a, b, w: (1 - w) * a + w * b, (q, q[::-1], 0.3)
    for alpha, n_drawn in ((1, count * n_states // 60), (0.3, count * n_states // 600 + 2)):
        yield (
            f"dirichlet({alpha})",
            partial(
                jb.policies.dirichlet,
                jb.problems.garnet(60, N_ACTIONS, 1),
                n_drawn,
                concentration=alpha,
            ),
            partial(rng.dirichlet, [alpha] * N_ACTIONS, (n_drawn, 60)),
            (),
        )
    few = jb.problems.garnet(12, N_ACTIONS, 1)
    ours, theirs = (
        partial(jb.policies.all_deterministic, few),
        partial(plain.all_deterministic, few.available),
    )
    yield "all_deterministic", ours, theirs, (count * n_states,)
    yield (
        "threshold",
        partial(jb.policies.threshold, mdp),
        lambda edges: (np.arange(n_states) >= edges[..., None]).sum(axis=1),
        (rng.integers(n_states, size=(count, N_ACTIONS - 1)),),
    )


def assert_same(name: str, answer: Any, expected: Any) -> None:
    if name.startswith("from_"):
        matrix, rewards = expected
        values = np.cos(np.arange(answer.n_states))
        q = rewards + (matrix @ values).reshape(rewards.shape)
        np.testing.assert_allclose(jb.q_values(answer, 1.0, values), q, atol=1e-12)
    elif name.startswith("dirichlet"):
        np.testing.assert_allclose(answer.var(), expected.var(), rtol=0.5)
    elif name == "transitions":
        np.testing.assert_allclose(answer[:5], expected)
    elif name != "stack":
        np.testing.assert_allclose(answer, expected, atol=1e-12)


def compare(name: str, *case: Any) -> str:
    ours, theirs = (functools.partial(function, *case[2]) for function in case[:2])
    assert_same(name, ours(), theirs())
    # By turns, since the price of fresh memory drifts.
    times = [[timing.warm(work, 0.01) for work in (ours, theirs)] for _ in range(3)]
    seconds, plain_seconds = np.min(times, axis=0)
    return f"{float(f'{seconds * 1e3:.3g}'):,g} ms, {plain_seconds / seconds:.2g}x"


def main(*names: str, sizes: tuple[str, ...] = tuple(SIZES), seed: int = 0) -> None:
    """Print our time, and the plain way's over ours.

    Args:
        names: The beginnings of the rows to time; all by default.
        sizes: Any of small, medium and large.
        seed: Of the inputs.
    """
    cells: dict[str, list[str]] = {}
    for size in sizes:
        (n_dense, n_sparse, count), rng = SIZES[size], np.random.default_rng(seed)
        groups = (
            dense_cases(n_dense, rng),
            sparse_cases(n_sparse, rng),
            policy_cases(n_sparse, count, rng),
        )
        for name, *case in (case for group in groups for case in group):
            if not names or name.startswith(names):
                cells.setdefault(name, []).append(compare(name, *case))
                print(size, name, cells[name][-1], flush=True)
    print(report.markdown(["Function", *sizes], [[name, *row] for name, row in cells.items()]))


if __name__ == "__main__":
    cyclopts.run(main)
