"""Checks on concrete numbers, which name the first place that is wrong."""

from collections.abc import Callable

import chex
import numpy as np

from jaxbellman.errors import InvalidInputError
from jaxbellman.model.arguments import first, refuse_any, subscript
from jaxbellman.model.structure import Structure
from jaxbellman.model.tables import Tables, is_stochastic, row_tolerance
from jaxbellman.numerics.arrays import AnyArray, has_tracer


def assert_stochastic(
    sums: np.ndarray, tolerance: float, describe: Callable[[tuple[int, ...]], str], advice: str = ""
) -> None:
    """Assert that each of `sums` is 1. `describe` names the row that has a given index."""
    stochastic = np.asarray(is_stochastic(sums, tolerance))
    try:
        chex.assert_equal(bool(stochastic.all()), True)
    except AssertionError:
        index = first(~stochastic)
        raise InvalidInputError(
            f"{describe(index)} sum to {sums[index]:.10g}, not 1.{advice}"
        ) from None


def check_model(
    structure: Structure, probabilities: AnyArray, rewards: AnyArray, initial: AnyArray
) -> None:
    """Refuse whatever is concrete and wrong. The arrays are float64."""
    stuck = ~structure.available.any(axis=1) & ~structure.terminal
    if stuck.any():
        raise InvalidInputError(
            f"{structure.place(*first(stuck))} has no available action. Give it a transition, or "
            "list it in terminal= if the episode ends there."
        )
    structure.check(probabilities, rewards)
    if not has_tracer(initial):
        refuse_any(~(initial >= 0), "initial", initial, "a probability must be at least 0")
        assert_stochastic(
            np.asarray(initial.sum()), structure.tolerance, lambda _: "the initial probabilities"
        )


def assert_valid(structure: Structure, tables: Tables, *leaves: np.ndarray) -> None:
    """Assert that P is stochastic, and the rest, as tabulating found. Only a fault is searched."""
    try:
        chex.assert_equal(
            bool(tables.valid & (tables.available == structure.available).all()), True
        )
    except AssertionError:
        check_model(structure, *(np.asarray(leaf, np.float64) for leaf in leaves))
        raise InvalidInputError("a row of probabilities does not sum to 1") from None


def check_policy(
    structure: Structure, policy: np.ndarray, offset: int, shape: tuple[int, ...]
) -> None:
    """Check policies [N, S, A] or [N, S]: those from `offset` on in a batch of the given shape."""
    live = ~structure.terminal

    def name(member: int) -> str:
        index = np.unravel_index(offset + member, shape)
        return subscript("policy", tuple(map(int, index)))

    def refuse(wrong: np.ndarray, message: str) -> None:
        if wrong.any():
            member, *place = index = first(wrong)
            raise InvalidInputError(
                message.format(name(member), policy[index], structure.place(*place))
            )

    if policy.ndim == 2:
        outside = live & ((policy < 0) | (policy >= np.int64(structure.n_actions)))
        last = structure.n_actions - 1
        refuse(outside, f"{{}} takes action {{}} in {{}}, but the actions are 0 to {last}")
        chosen = structure.available[np.arange(len(live)), np.where(live, policy, 0)]
        refuse(live & ~chosen, "{} takes action {} in {}, where it is unavailable")
        return
    tolerance = row_tolerance(policy.dtype)
    policy = np.where(live[:, None], policy.astype(np.float64), 0)
    refuse(~(policy >= 0), "{} has probability {} for {}; it must be at least 0")
    refuse(
        (policy > 0) & ~structure.available, "{} has probability {} for {}, which is unavailable"
    )
    assert_stochastic(
        np.where(live, policy.sum(axis=-1), 1),
        tolerance,
        lambda index: f"the probabilities of {name(index[0])} in {structure.place(index[1])}",
    )


def assert_stochastic_chains(
    structure: Structure, stochastic: np.ndarray, policies: AnyArray, shape: tuple[int, ...]
) -> None:
    """Assert that every row of every P_pi sums to 1, as compiled code found for each policy."""
    try:
        chex.assert_equal(bool(stochastic.all()), True)
    except AssertionError:
        member = int(stochastic.argmin())
        check_policy(structure, np.asarray(policies[member])[None], member, shape)
        name = subscript("policy", tuple(map(int, np.unravel_index(member, shape))))
        raise InvalidInputError(f"the rows of P_pi for {name} do not sum to 1") from None
