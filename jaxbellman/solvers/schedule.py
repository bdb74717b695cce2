"""Elimination rounds as fixed-size packets of arithmetic, for one `lax.scan` to run.

Every step has one form: target[t] += sum over k of W[left_k] * right[r_k] / (1 - W[loop_k]), where
W is the table of edge weights. In the factorisation, target and right are W too; in the
substitution they are the solution. The steps of one packet do not depend on each other.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxbellman.numerics.arrays import AnyArray, pytree, static
from jaxbellman.numerics.sparse_rows import positions_within
from jaxbellman.solvers.ordering import Round

Packets = Int[AnyArray, "packets 1+3*terms width"]  # rows: target, then left, right, loop by term


@pytree
class Schedule:
    factor: Packets
    substitute: Packets
    loops: Int[AnyArray, "S"]  # the slot of each state's edge to itself
    n_slots: int = static()  # the graph's edges, then fill, then one slot that stays zero


class PacketCosts(NamedTuple):
    """Times in units of one term, from which the shape of the packets is chosen."""

    step: float  # to read and write a target
    packet: float  # to start a packet, divided by the lanes that share it


class _Terms(NamedTuple):
    level: np.ndarray  # terms of a level need only the results of earlier levels
    target: np.ndarray
    left: np.ndarray
    right: np.ndarray
    loop: np.ndarray


def make_schedule(
    rounds: Sequence[Round], sources: np.ndarray, targets: np.ndarray, costs: PacketCosts
) -> Schedule:
    pivots = np.concatenate([step.pivots for step in rounds])
    n_states = len(pivots)
    level = np.empty(n_states, np.int32)
    level[pivots] = np.repeat(np.arange(len(rounds)), [len(step.pivots) for step in rounds])
    n_in = np.concatenate([np.diff(step.incoming.indptr) for step in rounds])
    n_out = np.concatenate([np.diff(step.outgoing.indptr) for step in rounds])
    # The lower factor has the edges (source, pivot), and the upper one (pivot, target).
    in_source = np.concatenate([step.incoming.indices for step in rounds])
    out_target = np.concatenate([step.outgoing.indices for step in rounds])
    in_pivot, out_pivot = np.repeat(pivots, n_in), np.repeat(pivots, n_out)

    states = np.arange(n_states)
    table = _Slots(
        n_states,
        (sources, targets),
        (
            np.concatenate([in_source, out_pivot, states]),
            np.concatenate([in_pivot, out_target, states]),
        ),
    )
    lower, upper = table.find(in_source, in_pivot), table.find(out_pivot, out_target)
    loops = table.find(states, states)

    # Each path source -> pivot -> target adds to the edge source -> target. The addition waits
    # until that edge is needed, so that all of its terms come together.
    fan_out = np.repeat(n_out, n_in)
    first = np.repeat(np.arange(len(lower), dtype=np.int32), fan_out)
    second = np.repeat(np.repeat(np.cumsum(n_out) - n_out, n_in), fan_out) + positions_within(
        fan_out
    )
    source, target = in_source[first], out_target[second]
    paths = _Terms(
        np.minimum(level[source], level[target]),
        table.find(source, target),
        lower[first],
        upper[second],
        loops[in_pivot][first],
    )
    forward = _Terms(level[in_source], in_source, lower, in_pivot, loops[in_pivot])
    backward = _Terms(
        2 * len(rounds) - level[out_pivot], out_pivot, upper, out_target, loops[out_target]
    )
    both = _Terms(*map(np.concatenate, zip(forward, backward, strict=True)))
    zero = table.size
    return Schedule(_pack(paths, zero, zero, costs), _pack(both, zero, 0, costs), loops, zero + 1)


class _Slots:
    """Numbers for the entries of the factors, in which the graph's own edges keep theirs."""

    def __init__(
        self, n_states: int, edges: tuple[np.ndarray, ...], entries: tuple[np.ndarray, ...]
    ) -> None:
        self._n_states = n_states
        self._keys = np.sort(self._key(*entries))
        self.size = len(self._keys)
        self._slots = np.full(self.size, -1, np.int32)
        n_edges = len(edges[0])
        self._slots[np.searchsorted(self._keys, self._key(*edges))] = np.arange(n_edges)
        self._slots[self._slots < 0] = np.arange(n_edges, self.size)

    def find(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return self._slots[np.searchsorted(self._keys, self._key(rows, columns))]

    def _key(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return rows.astype(np.int64) * self._n_states + columns


def _pack(terms: _Terms, zero: int, idle: int, costs: PacketCosts) -> np.ndarray:
    """Group terms into steps by target, and steps into packets. Padding adds 0 to slot `idle`."""
    keys = terms.level.astype(np.int64) << 32 | terms.target
    order = np.argsort(keys, kind="stable")
    (starts,) = np.nonzero(np.diff(keys[order], prepend=-1))
    n_terms, levels = np.diff(starts, append=len(keys)), terms.level[order[starts]]

    def steps_by_level(depth: int) -> np.ndarray:
        return np.bincount(levels, -(-n_terms // depth)).astype(np.int64)

    steps = {depth: steps_by_level(depth) for depth in (1, 2, 4, 8)}

    def time(shape: tuple[int, int]) -> float:
        depth, width = shape
        return (-(-steps[depth] // width)).sum() * (width * (depth + costs.step) + costs.packet)

    depth, width = min(((depth, 2**k) for depth in steps for k in range(13)), key=time)
    n_steps = -(-n_terms // depth)
    padding = -steps[depth] % width
    first_step = np.cumsum(n_steps) - n_steps + (np.cumsum(padding) - padding)[levels]
    step, term = np.divmod(positions_within(n_terms), depth)
    packet, lane = np.divmod(np.repeat(first_step, n_terms) + step, width)

    packets = np.empty(((steps[depth] + padding).sum() // width, 1 + 3 * depth, width), np.int32)
    packets[:] = np.array([idle] + [zero, idle, zero] * depth)[:, None]
    packets[packet, 0, lane] = terms.target[order]
    for row, column in enumerate((terms.left, terms.right, terms.loop), start=1):
        packets[packet, row + 3 * term, lane] = column[order]
    return packets
