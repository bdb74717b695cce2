"""Storage that stores nothing: outcomes are computed again, block by block, for every product."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxbellman.errors import InvalidInputError
from jaxbellman.model import building, checks
from jaxbellman.model.arguments import first
from jaxbellman.model.building import Options, Parts
from jaxbellman.model.chains import Chain, ChainForm, MixedChain, MixedForm, Values, Work
from jaxbellman.model.policy import Policy
from jaxbellman.model.sparse import SparseStorage
from jaxbellman.model.structure import Structure
from jaxbellman.model.tables import Tables
from jaxbellman.numerics.arrays import AnyArray, constant, has_tracer, pytree, static, total
from jaxbellman.numerics.sparse_rows import SparseRows

Step = Callable[[Array, Array, Array], tuple[Any, Any, Any, Any]]

MOST_STORED = 20_000_000  # outcomes, which take about 2 GB while they are being stored
_OUTCOMES_AT_ONCE = 1 << 17


@dataclasses.dataclass(frozen=True)
class Dynamics:
    step: Step
    n_states: int
    n_actions: int
    n_outcomes: int

    @property
    def block(self) -> int:
        return min(self.n_states, max(1, _OUTCOMES_AT_ONCE // (self.n_actions * self.n_outcomes)))

    @property
    def starts(self) -> np.ndarray:
        """Of blocks that cover the states. The last overlaps the one before."""
        return np.minimum(np.arange(0, self.n_states, self.block), self.n_states - self.block)

    def outcomes(self, start: Any, count: int) -> tuple[Array, ...]:
        """Next states, probabilities, rewards and done flags, each [count, A, K]."""

        def one(*indices: Array) -> tuple[Array, ...]:
            outcome = self.step(*indices)
            if not isinstance(outcome, tuple | list) or list(map(np.shape, outcome)) != [()] * 4:
                raise InvalidInputError(
                    "step must return four numbers: (next_state, probability, reward, done)"
                )
            return tuple(map(jnp.asarray, outcome))

        over_outcomes = jax.vmap(one, (None, None, 0))
        over_all = jax.vmap(jax.vmap(over_outcomes, (None, 0, None)), (0, None, None))
        try:
            return over_all(
                start + jnp.arange(count), jnp.arange(self.n_actions), jnp.arange(self.n_outcomes)
            )
        except jax.errors.JAXTypeError as error:
            raise InvalidInputError(
                "step is called with JAX tracers: write it with jax.numpy, and jnp.where for `if`"
            ) from error


@pytree
class FunctionStorage:
    available: AnyArray
    dynamics: Dynamics = static()

    @property
    def probabilities(self) -> NoReturn:
        _refuse()

    def expect(self, values: AnyArray, careful: bool = False) -> AnyArray:
        return self._by_blocks(lambda block, _: block.expect(values))

    def expect_under(self, policy: AnyArray, values: AnyArray, careful: bool) -> AnyArray:
        return self._by_blocks(lambda block, cut: block.expect_under(cut(policy), values, careful))

    def edge_weights(self, graph: Any, policy: AnyArray) -> NoReturn:
        _refuse()

    def roundings(self, careful: bool) -> int:
        return self.dynamics.n_outcomes + 1

    def block(self, start: Array) -> tuple[SparseStorage, Callable[[Array], Array]]:
        """The rows of a block of states, and the function that cuts the same from an array."""
        dynamics = self.dynamics
        cut = functools.partial(
            jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=dynamics.block
        )
        next_states, probabilities, _, done = dynamics.outcomes(start, dynamics.block)
        probabilities = probabilities.astype(jnp.float64)
        used = cut(self.available)[..., None] & (probabilities > 0) & (done == 0)
        weights = jnp.where(used, probabilities / total(probabilities, axis=2)[..., None], 0)
        columns = jnp.where(used, next_states, 0).astype(jnp.int32)
        flat = (-1, dynamics.n_outcomes)
        rows = SparseRows(columns.reshape(flat), weights.reshape(flat))
        return SparseStorage(None, rows, dynamics.n_actions), cut

    def _by_blocks(self, compute: Callable[..., Array]) -> Array:
        def write(result: Array, start: Array) -> tuple[Array, None]:
            return jax.lax.dynamic_update_slice_in_dim(
                result, compute(*self.block(start)), start, 0
            ), None

        shape = jax.eval_shape(lambda start: compute(*self.block(start)), 0).shape
        return jax.lax.scan(
            write,
            jnp.zeros((self.dynamics.n_states, *shape[1:])),
            jnp.asarray(self.dynamics.starts),
        )[0]


@pytree
class FunctionFlowChain(Chain):
    forward: MixedChain
    most_incoming: int = static()

    def expect(self, values: Values, careful: bool = False) -> Values:
        return jax.vjp(self.forward.expect, constant(values))[1](values)[0]

    def roundings(self, careful: bool = False) -> int:
        return self.most_incoming + self.forward.roundings()


@pytree
class FunctionFlowForm(ChainForm):
    forward: MixedForm
    most_incoming: int = static()

    def build(self, model: Tables, policy: Policy) -> Chain:
        return FunctionFlowChain(self.forward.build(model, policy), self.most_incoming)

    @property
    def work(self) -> Work:
        return self.forward.work


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FunctionStructure(Structure):
    dynamics: Dynamics
    has_done: bool
    most_incoming: int
    is_listed = False

    def tabulate(self, magnitudes: AnyArray, rewards: AnyArray, initial: AnyArray) -> Tables:
        """The model's leaves are the expected absolute rewards and the expected rewards."""
        return Tables(
            storage=FunctionStorage(self.available, self.dynamics),
            rewards=rewards,
            magnitudes=magnitudes,
            row_sums=self.available,  # rows are normalised as they are computed
            available=self.available,
            live=~self.terminal,
            initial=initial,
            valid=np.True_,
            roundings=2 * self.sum_roundings + 2,
            can_end=self.can_end,
        )

    def mixed_form(self) -> MixedForm:
        return MixedForm(gathered=self.available.size * self.dynamics.n_outcomes, multiplied=0)

    def flow_form(self) -> ChainForm:
        return FunctionFlowForm(self.mixed_form(), self.most_incoming)

    def explicit_form(self, deterministic: bool) -> None:
        return None

    def _listed(self, *_: Any) -> NoReturn:
        _refuse()

    sum_outcomes = spread = locate = store = _listed  # pyright: ignore[reportAssignmentType]

    @property
    def graph(self) -> None:
        return None

    @property
    def sum_roundings(self) -> int:
        return self.dynamics.n_outcomes

    @property
    def can_end(self) -> bool:
        return super().can_end or self.has_done


def _refuse() -> NoReturn:
    raise InvalidInputError(
        "This needs the model's transitions listed, but a function with over "
        f"{MOST_STORED:,} outcomes is never stored. Discounted values, operators, occupancy and "
        "control do work."
    )


def from_function(dynamics: Dynamics, options: Options) -> Parts:
    if dynamics.n_states * dynamics.n_actions * dynamics.n_outcomes <= MOST_STORED:
        with jax.ensure_compile_time_eval(), jax.enable_x64(True):
            next_states, probabilities, rewards, done = (
                part if has_tracer(part) else np.asarray(part)
                for part in dynamics.outcomes(0, dynamics.n_states)
            )
        return building.from_successors(next_states, probabilities, rewards, done, options)
    return _survey(dynamics, options)


def _survey(dynamics: Dynamics, options: Options) -> Parts:
    """Check every outcome once, and keep only what belongs to each pair."""
    fields, initial = building.read_options(
        dynamics.n_states, dynamics.n_actions, np.float64, options
    )
    available, incoming, has_done = (
        fields["available"],
        np.zeros(dynamics.n_states, np.int32),
        False,
    )
    rewards, magnitudes = np.zeros(available.shape), np.zeros(available.shape)
    outcomes = jax.jit(functools.partial(dynamics.outcomes, count=dynamics.block))
    for start in map(int, dynamics.starts):
        with jax.ensure_compile_time_eval(), jax.enable_x64(True):
            next_states, chances, pays, done = map(np.asarray, outcomes(start))
        block = slice(start, start + dynamics.block)
        available[block] &= ~total(np.isneginf(pays) & (chances > 0), axis=2).astype(bool)
        used = available[block, :, None] & (chances != 0)
        chances, pays = np.where(used, chances, 0.0), np.where(used, pays, 0.0)
        outside = (
            (next_states < 0)
            | (next_states >= dynamics.n_states)
            | (next_states != np.floor(next_states))
        )
        wrong = used & (outside | ~(chances > 0) | ~np.isfinite(pays))
        if wrong.any():
            state, action, outcome = index = first(wrong)
            raise InvalidInputError(
                f"step({start + state}, {action}, {outcome}) gives next state "
                f"{next_states[index]}, probability {chances[index]} and reward {pays[index]}; "
                "one of them is out of range"
            )
        sums = np.where(available[block], total(chances, axis=2), 1)
        checks.assert_stochastic(
            sums,
            fields["tolerance"],
            lambda pair, start=start: (
                f"the probabilities of state {start + pair[0]}, action {pair[1]}"
            ),
        )
        rewards[block], magnitudes[block] = (
            total(chances * x, axis=2) / sums for x in (pays, np.abs(pays))
        )
        np.add.at(incoming, next_states[used].astype(int), np.int32(1))
        has_done |= bool(done[used].any())
    structure = FunctionStructure(
        **fields, dynamics=dynamics, has_done=has_done, most_incoming=int(incoming.max())
    )
    return Parts(structure, magnitudes, rewards, initial)
