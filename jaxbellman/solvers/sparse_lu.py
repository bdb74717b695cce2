"""SuperLU on the host, for a few policies or for factors too large to schedule."""

import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, Int

from jaxbellman.model.chains import ChainForm, ExplicitChain, Values
from jaxbellman.numerics import float64, threads
from jaxbellman.numerics.arrays import AnyArray, pytree, take
from jaxbellman.solvers.direct import Factoriser, Inverse, Result
from jaxbellman.solvers.ordering import factorise

_NO_TICKET = -1.0

# Factors stay on the host between calls, under a ticket. They are only a cache: each call also
# brings what is needed to make them again, so XLA is free to merge or reorder the calls.
_kept: dict[float, dict[tuple[int, int], Any]] = {}
_tickets = itertools.count()
_lock = threading.Lock()


@pytree
class SparseLU(Factoriser):
    name: ClassVar[str] = "sparse_lu"
    form: ChainForm
    rank: Int[AnyArray, "S"] | None  # the order of elimination, if it is not left to SuperLU

    def solve(self, chain: ExplicitChain, gammas: Array, source: Values) -> Values:
        return self._call(jnp.array(_NO_TICKET), gammas, source, self._entries(chain))

    def with_inverse(
        self, chain: ExplicitChain, gammas: Array, use: Callable[[Inverse], Result]
    ) -> Result:
        entries = self._entries(chain)
        ticket = float64.on_host(_issue, (), gammas, *entries)
        result: Any = use(lambda source: self._call(ticket, gammas, source, entries))
        # Adding the zero that comes back puts the release after the last use.
        return result + float64.on_host(_release, (), ticket, result.ravel()[0])

    def _entries(self, chain: ExplicitChain) -> tuple[Array, ...]:
        rows, columns, weights = chain.entries()
        if self.rank is None:
            return rows, columns, weights
        return take(self.rank, rows), take(self.rank, columns), weights

    def _call(self, ticket: Array, gammas: Array, source: Values, entries: Any) -> Values:
        if self.rank is not None:
            source = jnp.zeros_like(source).at[self.rank].set(source, unique_indices=True)
        sources = jnp.moveaxis(source, 0, -1)
        solve = functools.partial(_solve, self.rank is not None)
        solved = float64.on_host(solve, sources.shape, ticket, gammas, sources, *entries)
        solved = jnp.moveaxis(solved, -1, 0)
        return solved if self.rank is None else take(solved, self.rank)


def _issue(*_: np.ndarray) -> np.ndarray:
    with _lock:
        if len(_kept) > 2 * threads.n_cores():  # left behind by calls that were interrupted
            del _kept[min(_kept)]
        _kept[ticket := float(next(_tickets))] = {}
    return np.array(ticket)


def _release(ticket: np.ndarray, _: np.ndarray) -> np.ndarray:
    with _lock:
        _kept.pop(float(ticket), None)
    return np.array(0.0)


def _solve(
    is_ordered: bool,
    ticket: np.ndarray,
    gammas: np.ndarray,
    sources: np.ndarray,
    *entries: np.ndarray,
) -> np.ndarray:
    kept = _kept.get(float(ticket))
    values = np.zeros(sources.shape)

    def solve_member(member: tuple[int, int]) -> None:
        inverse = None if kept is None else kept.get(member)
        if inverse is None:
            own = (part[member[0] % len(part)] for part in entries)
            inverse = _factorise(is_ordered, sources.shape[-1], gammas[member], *own)
            if kept is not None:
                kept[member] = inverse
        values[member] = inverse(sources[member])

    threads.for_each(solve_member, list(map(tuple, np.argwhere(sources.any(axis=-1)))))
    return values


def _factorise(
    is_ordered: bool, n_states: int, gamma: float, *entries: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    rows, columns, weights = (part[entries[2] != 0] for part in entries)
    states = np.arange(n_states, dtype=np.int32)
    system = scipy.sparse.csc_array(
        (
            np.append(-gamma * weights, np.ones(n_states)),
            (np.append(rows, states), np.append(columns, states)),
        ),
        (n_states, n_states),
    )
    try:
        return factorise(system, is_ordered).solve
    except RuntimeError:  # singular to working precision: propose nothing
        return np.zeros_like
