"""One LU factorisation for each policy, on the host, shared by all of its gammas.

With M the inverse of I - g0 P, (I - g P) M = (g / g0) I + (1 - g / g0) M. So one Krylov basis of M
serves every g, and it is short for any g whose 1 - g is within a factor of 10 or so of 1 - g0.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
from jaxtyping import Array, Float

from jaxbellman.model.chains import ChainForm, ExplicitChain, Values
from jaxbellman.numerics import float64, threads
from jaxbellman.numerics.arrays import pytree
from jaxbellman.solvers.base import Goal, Proposal, Solver, in_one_step

Vector = Float[np.ndarray, "S"]

FEWEST_TO_SHARE = 4  # a basis costs about as much as two more factorisations
_WIDEST_GROUP = 300  # the ratio of the largest 1 - g to the smallest
_LONGEST_BASIS = 120
_TEST_EVERY = 4


@pytree
class SharedLU(Solver):
    name: ClassVar[str] = "shared_lu"
    form: ChainForm

    def solve(self, chain: ExplicitChain, gammas: Array, source: Values, goal: Goal) -> Proposal:
        n_states, n_policies, n_gammas = source.shape
        values = float64.on_host(
            _solve_tile,
            (n_policies, n_gammas, n_states),
            gammas,
            source.transpose(1, 2, 0),
            goal.absolute / goal.horizon,
            goal.relative / goal.horizon,
            goal.steps_left > 0,
            *chain.entries(),
        )
        return in_one_step(values.transpose(2, 0, 1), goal)


def _solve_tile(
    gammas: np.ndarray,
    sources: np.ndarray,
    absolute: np.ndarray,
    relative: np.ndarray,
    wanted: np.ndarray,
    *entries: np.ndarray,
) -> np.ndarray:
    values = np.zeros(sources.shape)

    def solve_policy(policy: int) -> None:
        factorise = _factoriser(sources.shape[-1], *(part[policy % len(part)] for part in entries))
        source = sources[policy]
        for group in _groups(gammas, np.flatnonzero(wanted[policy])):
            if len(group) >= FEWEST_TO_SHARE and (source[group] == source[group[0]]).all():
                shared = _solve_together(
                    factorise,
                    gammas[group],
                    source[group[0]],
                    absolute[policy, group],
                    relative[policy, group],
                )
                if shared is not None:
                    values[policy, group] = shared
                    continue
            for member in group:
                values[policy, member] = factorise(gammas[member])(source[member])

    threads.for_each(solve_policy, np.flatnonzero(wanted.any(axis=1)))
    return values


def _groups(gammas: np.ndarray, members: np.ndarray) -> Iterator[np.ndarray]:
    """Split members into as few equal ranges of log(1 - gamma) as `_WIDEST_GROUP` allows."""
    scale = np.log(np.maximum(1 - gammas[members], 1e-17)) / np.log(_WIDEST_GROUP)
    edges = np.linspace(scale.min(), scale.max(), int(np.ptp(scale)) + 2)[1:-1]
    labels = np.digitize(scale, edges)
    return (members[labels == label] for label in np.unique(labels))


def _factoriser(
    n_states: int, *entries: np.ndarray
) -> Callable[[float], Callable[[Vector], Vector]]:
    """gamma -> (b -> the solution of x = b + gamma P x)."""
    if len(entries) == 1:
        return functools.partial(_factorise_dense, entries[0])
    rows, columns, weights = entries
    used = weights != 0
    chain = scipy.sparse.csc_array(
        (weights[used], (rows[used], columns[used])), (n_states, n_states)
    )
    return functools.partial(_factorise_sparse, chain)


def _factorise_dense(chain: np.ndarray, gamma: float) -> Callable[[Vector], Vector]:
    system = chain * -gamma
    system.flat[:: len(chain) + 1] += 1
    # LAPACK wants columns contiguous, so factorise the transpose and save a copy.
    factors, pivots, _ = scipy.linalg.lapack.dgetrf(system.T, overwrite_a=True)  # pyright: ignore[reportAttributeAccessIssue]
    return lambda source: scipy.linalg.lu_solve(
        (factors, pivots), source, trans=1, check_finite=False
    )


def _factorise_sparse(chain: Any, gamma: float) -> Callable[[Vector], Vector]:
    system = scipy.sparse.eye_array(chain.shape[0], format="csc") - gamma * chain
    try:
        # The system is diagonally dominant, so it needs no pivoting.
        return scipy.sparse.linalg.splu(
            system,
            permc_spec="MMD_AT_PLUS_A",
            diag_pivot_thresh=0,
            relax=1,
            panel_size=1,
            options={"SymmetricMode": True},
        ).solve
    except RuntimeError:  # singular to working precision: propose nothing
        return np.zeros_like


def _solve_together(
    factorise: Callable[[float], Callable[[Vector], Vector]],
    gammas: np.ndarray,
    source: Vector,
    absolute: np.ndarray,
    relative: np.ndarray,
) -> Float[np.ndarray, "G S"] | None:
    """Solutions whose residuals meet the goal, or None if the basis would grow too long."""
    size = np.abs(source).max()
    if not 0 < size < np.inf:
        return None
    centre = max(1 - np.sqrt((1 - gammas.min()) * (1 - gammas.max())), 0.1)
    apply_inverse = factorise(centre)
    basis = np.empty((_LONGEST_BASIS + 1, len(source)))
    hessenberg = np.zeros((_LONGEST_BASIS + 1, _LONGEST_BASIS))
    length = np.linalg.norm(source / size)
    basis[0] = source / size / length
    extremes = np.array([gammas.argmin(), gammas.argmax()])  # the last to converge
    allowed = absolute.copy()

    def combine(members: Any, n: int) -> tuple[np.ndarray, np.ndarray]:
        """The weights on the first n + 1 basis vectors, and the largest residuals."""
        ratio = (gammas[members] / centre)[:, None, None]
        reduced = ratio * np.eye(n) + (1 - ratio) * hessenberg[:n, :n]
        weights = np.linalg.solve(reduced, np.eye(n)[0]) * (size * length)
        leak = hessenberg[n, n - 1] * np.abs(basis[n]).max()
        return weights @ hessenberg[: n + 1, :n].T, np.abs(
            (1 - ratio.ravel()) * weights[:, -1]
        ) * leak

    for n in range(1, _LONGEST_BASIS + 1):
        vector = apply_inverse(basis[n - 1])
        hessenberg[:n, n - 1] = overlaps = basis[:n] @ vector
        vector -= overlaps @ basis[:n]
        hessenberg[n, n - 1] = norm = np.linalg.norm(vector)
        exhausted = not norm > 1e-14 * np.abs(overlaps).max()
        basis[n] = 0 if exhausted else vector / norm
        if n % _TEST_EVERY and not exhausted:
            continue
        try:
            weights, residuals = combine(extremes, n)
            if n == 2 * _TEST_EVERY:  # long enough to tell how large the values are
                sizes = np.abs(weights @ basis[: n + 1]).max(axis=1)
                allowed[extremes] = np.maximum(absolute[extremes], relative[extremes] * sizes)
            if (residuals <= allowed[extremes]).all():
                return combine(slice(None), n)[0] @ basis[: n + 1]
        except np.linalg.LinAlgError:
            return None
    return None
