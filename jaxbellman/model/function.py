"""Storage that stores nothing: outcomes are computed again, block by block, for every product."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array

from jaxbellman.errors import InvalidInputError
from jaxbellman.model.arguments import refuse_any
from jaxbellman.model.chains import ChainForm, MixedForm
from jaxbellman.model.flows import DerivedFlowForm
from jaxbellman.model.sparse import SparseStorage
from jaxbellman.model.structure import PairMatrix, Sampler, Step, Storage, Structure, Transitions
from jaxbellman.model.tables import Tables, is_stochastic
from jaxbellman.numerics import memory
from jaxbellman.numerics.arrays import (
    AnyArray,
    constant,
    has_tracer,
    namespace,
    pytree,
    static,
    total,
)
from jaxbellman.numerics.sparse_rows import SparseRows

StepFunction = Callable[[Array, Array, Array], tuple[Any, Any, Any, Any]]

MOST_LISTED = 200_000_000  # outcomes: the analysis of their graph takes about 50 bytes for each
_OUTCOMES_AT_ONCE = 1 << 17


class Outcomes(NamedTuple):
    """Each [..., K]."""

    next_states: AnyArray
    probabilities: AnyArray
    rewards: AnyArray
    done: AnyArray

    def normalised(self, available: AnyArray, expected_rewards: AnyArray = None) -> "Outcomes":
        """With zeros where it cannot happen, and rewards shifted to the given mean, if any."""
        xp, last = namespace(*self, available), self.probabilities.ndim - 1
        used = available[..., None] & (self.probabilities > 0)
        weights = xp.where(used, self.probabilities.astype(xp.float64), 0)
        sums = total(weights, last)[..., None]
        weights, rewards = weights / xp.where(sums > 0, sums, 1), xp.where(used, self.rewards, 0)
        if expected_rewards is not None:
            shift = expected_rewards - total(weights * rewards, last)
            is_rounding = abs(shift) < 1e-13 * total(weights * abs(rewards), last)
            rewards = rewards + (shift - constant(shift * is_rounding))[..., None]
        next_states = xp.where(used, self.next_states, 0).astype(xp.int32)
        return Outcomes(next_states, weights, rewards, self.done != 0)


@dataclasses.dataclass(frozen=True)
class Dynamics:
    step: StepFunction
    n_states: int
    n_actions: int
    n_outcomes: int

    @property
    def size(self) -> int:
        return self.n_states * self.n_actions * self.n_outcomes

    @property
    def block(self) -> int:
        return min(self.n_states, max(1, _OUTCOMES_AT_ONCE // (self.n_actions * self.n_outcomes)))

    @property
    def starts(self) -> np.ndarray:
        """Of blocks that cover the states. The last overlaps the one before."""
        return np.minimum(np.arange(0, self.n_states, self.block), self.n_states - self.block)

    def of_pair(self, state: Array, action: Array) -> Outcomes:
        def one(index: Array) -> Outcomes:
            outcome = self.step(state, action, index)
            if not isinstance(outcome, tuple | list) or list(map(np.shape, outcome)) != [()] * 4:
                raise InvalidInputError(
                    "step must return four numbers: (next_state, probability, reward, done)"
                )
            return Outcomes(*map(jnp.asarray, outcome))

        try:
            return jax.vmap(one)(jnp.arange(self.n_outcomes))
        except jax.errors.JAXTypeError as error:
            raise InvalidInputError(
                "step is called with JAX tracers: write it with jax.numpy, and jnp.where for `if`"
            ) from error

    def of_states(self, start: Any, count: int) -> Outcomes:
        over_pairs = jax.vmap(jax.vmap(self.of_pair, (None, 0)), (0, None))
        return over_pairs(start + jnp.arange(count), jnp.arange(self.n_actions))

    def blocks(self) -> Iterator[tuple[slice, Outcomes]]:
        """All outcomes on the host, for one slice of the states after another."""
        compiled = jax.jit(functools.partial(self.of_states, count=self.block))
        for index, start in enumerate(map(int, self.starts)):
            with jax.ensure_compile_time_eval(), jax.enable_x64(True):
                outcomes = compiled(start)
            first = index * self.block
            new = (np.asarray(part)[first - start :] for part in outcomes)
            yield slice(first, start + self.block), Outcomes(*new)


@pytree
class FunctionStorage:
    available: AnyArray
    dynamics: Dynamics = static()
    rewards: AnyArray = None  # if these expected ones are given, `expect` is weighted by rewards

    def listing(self) -> tuple[AnyArray, ...]:
        """Next states, with -1 where the episode ends, and probabilities."""
        return self.by_blocks(
            lambda block, _: (jnp.where(block.done, -1, block.next_states), block.probabilities)
        )

    def expect(self, values: AnyArray, careful: bool = False) -> AnyArray:
        return self.by_blocks(lambda block, _: self._stored(block).expect(values))

    def expect_under(self, policy: AnyArray, values: AnyArray, careful: bool) -> AnyArray:
        return self.by_blocks(
            lambda block, cut: self._stored(block).expect_under(cut(policy), values, careful)
        )

    def roundings(self, careful: bool) -> int:
        return self.dynamics.n_outcomes + 1

    def by_blocks(self, compute: Callable[[Outcomes, Callable[[Array], Array]], Any]) -> Any:
        """Join `compute(outcomes, cut)` over blocks of states; `cut` takes those from an array."""
        dynamics = self.dynamics

        @jax.jit  # so that it is traced only once
        def for_block(start: Array) -> Any:
            def cut(array: Array) -> Array:
                return jax.lax.dynamic_slice_in_dim(array, start, dynamics.block)

            masks = jax.tree.map(cut, (self.available, self.rewards))
            return compute(dynamics.of_states(start, dynamics.block).normalised(*masks), cut)

        def write(whole: Any, start: Array) -> tuple[Any, None]:
            put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
            return jax.tree.map(put, whole, for_block(start)), None

        zeros = jax.tree.map(
            lambda part: jnp.zeros((dynamics.n_states, *part.shape[1:]), part.dtype),
            jax.eval_shape(for_block, dynamics.starts[0]),
        )
        return jax.lax.scan(write, zeros, jnp.asarray(dynamics.starts))[0]

    def _stored(self, block: Outcomes) -> SparseStorage:
        weights = jnp.where(block.done, 0, block.probabilities)
        weights = weights if self.rewards is None else weights * block.rewards
        flat = (-1, self.dynamics.n_outcomes)
        rows = SparseRows(block.next_states.reshape(flat), weights.reshape(flat))
        return SparseStorage(None, rows, self.dynamics.n_actions)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FunctionStructure(Structure):
    """Its rewards are the expected ones. In place of probabilities it has their magnitudes."""

    dynamics: Dynamics
    has_done: bool
    most_incoming: int

    def check(self, probabilities: AnyArray, rewards: AnyArray) -> None:
        if not has_tracer(rewards):
            refuse_any(~np.isfinite(rewards), "rewards", rewards, "it must be finite")

    def tabulate(self, probabilities: AnyArray, rewards: AnyArray, initial: AnyArray) -> Tables:
        xp = namespace(probabilities, rewards, initial)
        valid = xp.isfinite(rewards).all() & (initial >= 0).all()
        return Tables(
            storage=FunctionStorage(self.available, self.dynamics),
            rewards=rewards,
            magnitudes=xp.maximum(probabilities, abs(rewards)),
            available=xp.asarray(self.available),
            live=xp.asarray(~self.terminal),
            initial=initial / constant(initial.sum()),
            valid=xp.asarray(valid & is_stochastic(initial.sum(), self.tolerance)),
            roundings=2 * self.dynamics.n_outcomes + 2,
            can_end=self.can_end,
        )

    def tidy(self, tables: Tables, rewards: AnyArray) -> tuple[AnyArray, AnyArray]:
        return tables.magnitudes, tables.rewards

    def transitions(self, probabilities: np.ndarray, rewards: np.ndarray) -> Transitions:
        size = self.dynamics.size
        memory.require(80 * size, f"A list of {size:,} outcomes", "Keep the model as a function.")
        parts = []
        for block, given in self.dynamics.blocks():
            outcomes = given.normalised(self.available[block], rewards[block])
            state, action, _ = index = np.nonzero(outcomes.probabilities)
            parts.append((block.start + state, action, *(part[index] for part in outcomes)))
        return Transitions(*map(np.concatenate, zip(*parts, strict=True)))

    def pair_matrix(self, *listing: np.ndarray) -> PairMatrix:
        next_states, weights = (part.reshape(self.available.size, -1) for part in listing)
        goes_on = (weights > 0) & (next_states >= 0)
        starts = np.pad(goes_on.sum(axis=1).cumsum(dtype=np.int32), (1, 0))
        steps = scipy.sparse.csr_array(
            (weights[goes_on], next_states[goes_on], starts), (len(weights), self.n_states)
        )
        return PairMatrix(steps, ((weights > 0) & ~goes_on).any(axis=1))

    def sampler(self, model: Tables, rewards: AnyArray) -> Sampler:
        def sample(state: Array, action: Array, chance: Array) -> tuple[Array, ...]:
            given = self.dynamics.of_pair(state.astype(int), action.astype(int))
            outcomes = given.normalised(model.available[state, action], rewards[state, action])
            running_sum = jnp.cumsum(outcomes.probabilities)
            index = jnp.argmax(running_sum > chance * running_sum[-1])
            return outcomes.next_states[index], outcomes.rewards[index], outcomes.done[index]

        return lambda *arrays: Step(*jnp.vectorize(sample)(*arrays))

    def reward_moments(self, model: Tables, rewards: AnyArray) -> tuple[AnyArray, Storage]:
        weighted = FunctionStorage(model.available, self.dynamics, rewards)
        squares = weighted.by_blocks(
            lambda block, _: total(block.probabilities * block.rewards**2, axis=2)
        )
        return squares, weighted

    def mixed_form(self) -> MixedForm:
        return MixedForm(gathered=self.dynamics.size, multiplied=0)

    def flow_form(self) -> ChainForm:
        return DerivedFlowForm(self.mixed_form(), self.most_incoming)

    def explicit_form(self, deterministic: bool) -> None:
        return None

    @property
    def graph(self) -> None:
        return None

    @property
    def can_list(self) -> bool:
        return self.dynamics.size <= MOST_LISTED

    @property
    def can_end(self) -> bool:
        return super().can_end or self.has_done
