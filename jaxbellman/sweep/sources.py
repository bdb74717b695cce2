"""Build the model and the policies that a config names."""

import contextlib
import functools
import hashlib
import inspect
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jaxbellman as jb
from jaxbellman import inputs, policies, problems
from jaxbellman.errors import InvalidInputError
from jaxbellman.model import arguments, checks
from jaxbellman.model.gymnasium import from_gymnasium
from jaxbellman.model.mdp import MDP
from jaxbellman.numerics.arrays import AnyArray
from jaxbellman.operators import q_values
from jaxbellman.sweep import config as keys
from jaxbellman.sweep.config import Config

_PATH_OPTIONS = ("labels", "state_rewards", "transition_rewards")
_NAMED_POLICIES = ("uniform", "optimal")
_CHECKED_AT_ONCE = 1 << 22  # numbers


class Family(NamedTuple):
    """Numbered policies, made on demand."""

    size: int
    take: Callable[[int, int], AnyArray]  # (first, how many); it may stop short at `size`
    names: list[str] | None = None


@contextlib.contextmanager
def blaming(key: str) -> Iterator[None]:
    """Say which part of the config a refusal comes from."""
    try:
        yield
    except InvalidInputError as error:
        raise InvalidInputError(f"{key}: {error}") from None


def input_files(config: Config) -> dict[str, str]:
    """The paths in a config, by their keys."""
    model, family = config.model, config.policies
    paths = {"model.file": model.file, "policies.file": getattr(family, "file", None)}
    if model.file is not None:
        paths |= {f"model.options.{key}": model.options.get(key) for key in _PATH_OPTIONS}
    for key in ("base", "first", "second"):
        if (name := getattr(family, key, None)) not in _NAMED_POLICIES:
            paths[f"policies.{key}"] = name
    return {key: str(path) for key, path in paths.items() if path is not None}


def locate(base: Path, path: Any) -> Path:
    return base / Path(str(path)).expanduser()


def hash_file(path: Path) -> str:
    if not path.is_file():
        raise InvalidInputError(f"there is no file {path}")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_model(mdp: MDP) -> str:
    """In float32, since the last bits of a generated model may differ between machines."""
    digest = hashlib.sha256()
    for column in (*mdp.transitions(), np.asarray(mdp.initial), mdp.terminal):
        digest.update(np.ascontiguousarray(column, "<f4" if column.dtype.kind == "f" else "<i4"))
    return digest.hexdigest()


def build_model(model: keys.Model, base: Path) -> MDP:
    if model.problem is not None:
        if model.problem not in problems.__all__:
            raise InvalidInputError(
                f"model.problem is {model.problem!r}; it must be one of "
                f"{', '.join(problems.__all__)}"
            )
        return _call("model", getattr(problems, model.problem), options=model.options)
    if model.gymnasium is not None:
        return _call("model", from_gymnasium, model.gymnasium, options=model.options)
    paths = {key: locate(base, path) for key, path in model.options.items() if key in _PATH_OPTIONS}
    return _call("model", jb.load, locate(base, model.file), options=model.options | paths)


def _call(section: str, function: Callable[..., Any], *given: Any, options: dict[str, Any]) -> Any:
    """Call a function with a section's free-form options, and refuse wrong ones by their path."""
    parameters = list(inspect.signature(function).parameters.values())[len(given) :]
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
        known = [parameter.name for parameter in parameters]
        if unknown := options.keys() - known:
            raise InvalidInputError(
                f"{section}.options.{min(unknown)} is not a known key; {function.__name__} takes "
                f"{', '.join(known) or 'no options'}"
            )
        for parameter in parameters:
            if parameter.default is parameter.empty and parameter.name not in options:
                raise InvalidInputError(f"{section}.options.{parameter.name} is missing")
    try:
        return function(*given, **options)
    except (TypeError, ValueError) as error:
        named = next((word for word in re.findall(r"\w+", str(error)) if word in options), None)
        place = f"{section}.options.{named}" if named else section
        raise InvalidInputError(f"{place}: {error}") from None


def build_policies(config: Config, mdp: MDP, base: Path) -> Family:
    """Checks everything that can be wrong, but solves nothing until policies are taken."""
    gammas = np.array(config.gammas.resolve())

    def single(key: str, name: str) -> Callable[[], np.ndarray]:
        with blaming(f"policies.{key}"):
            return _single(name, mdp, base, gammas.max())

    match family := config.policies:
        case keys.Dirichlet():
            draw = functools.partial(
                policies.dirichlet, mdp, seed=family.seed, concentration=family.concentration
            )
            return Family(family.count, lambda first, size: draw(size, start=first))
        case keys.AllDeterministic():
            return _all_deterministic(mdp, family.count)
        case keys.Uniform():
            return _listed(policies.uniform(mdp)[None])
        case keys.Optimal():
            return _over(gammas, lambda gamma: jb.optimize(mdp, gamma).policy)
        case keys.EpsilonGreedy():
            greedy, uniform = single("base", family.base), policies.uniform(mdp)
            epsilons = _fractions("epsilons", family.epsilons)
            return _over(epsilons, lambda epsilon: policies.mixture(greedy(), uniform, epsilon))
        case keys.Mixture():
            first, second = single("first", family.first), single("second", family.second)
            weights = _fractions("weights", family.weights)
            return _over(weights, lambda weight: policies.mixture(first(), second(), weight))
        case keys.Softmax():
            return _softmax(mdp, single("base", family.base), family, gammas.max())
        case keys.Threshold():
            return _thresholds(mdp, family)
        case keys.PolicyFile():
            return _from_file(mdp, locate(base, family.file), family.options)


def _over(parameters: np.ndarray, make: Callable[[np.ndarray], AnyArray]) -> Family:
    return Family(len(parameters), lambda first, size: make(parameters[first : first + size]))


def _listed(batch: np.ndarray) -> Family:
    return _over(batch, np.asarray)


def _all_deterministic(mdp: MDP, count: int | None) -> Family:
    there_are = policies.count_deterministic(mdp)
    size = count or there_are
    if size >= 2**63:
        raise InvalidInputError(
            f"policies: about 2^{size.bit_length() - 1} deterministic policies are too many to "
            "list. Give policies.count to take the first of them."
        )
    if size > there_are:
        raise InvalidInputError(f"policies.count is {size:,}, but there are only {there_are:,}")
    return Family(
        size, lambda first, n: policies.all_deterministic(mdp, min(n, size - first), start=first)
    )


def _softmax(
    mdp: MDP, base: Callable[[], np.ndarray], family: keys.Softmax, gamma: float
) -> Family:
    temperatures = _numbers(family.temperatures)
    if not (temperatures > 0).all():
        raise InvalidInputError("policies.temperatures must all be above 0")
    q = functools.cache(lambda: q_values(mdp, gamma, jb.evaluate(mdp, base(), gamma).values))
    return _over(temperatures, lambda temperature: policies.softmax(mdp, q(), temperature))


def _thresholds(mdp: MDP, family: keys.Threshold) -> Family:
    with blaming("policies.thresholds"):
        rows = _numbers(family.thresholds)
        rows = rows.reshape(len(rows), -1)
        made = _over(rows, lambda part: policies.threshold(mdp, part, family.actions))
        _check(mdp, made)
    return made


def _numbers(given: Any) -> np.ndarray:
    if isinstance(given, keys.Range):
        return np.linspace(given.start, given.stop, given.count)
    return np.asarray(arguments.numbers("the list", given), float)


def _fractions(key: str, given: keys.Numbers) -> np.ndarray:
    numbers = _numbers(given)
    wrong = ~((numbers >= 0) & (numbers <= 1))
    arguments.refuse_any(wrong, f"policies.{key}", numbers, "it must be from 0 to 1")
    return numbers


def _single(name: str, mdp: MDP, base: Path, gamma: float) -> Callable[[], np.ndarray]:
    """A function that gives "uniform", "optimal" or the policy in a file, as probabilities."""

    def probabilities(policy: Any) -> np.ndarray:
        if inputs.is_deterministic(policy):
            policy = policies.one_hot(np.where(mdp.terminal, 0, policy), mdp.n_actions)
        return np.asarray(policy, float)

    if name == "optimal":
        return functools.cache(lambda: probabilities(jb.optimize(mdp, gamma).policy))
    if name == "uniform":
        return lambda: policies.uniform(mdp)
    family = _from_file(mdp, locate(base, name), {})
    if family.size != 1:
        raise InvalidInputError(f"{name} holds {family.size:,} policies; it must hold one")
    return lambda: probabilities(family.take(0, 1)[0])


def _from_file(mdp: MDP, path: Path, options: dict[str, Any]) -> Family:
    from jaxbellman.io.policies import read_policies  # most sweeps read no file

    batch, names = _call("policies", read_policies, path, mdp, options=options)
    family = _listed(batch.reshape(-1, *batch.shape[len(inputs.batch_shape(batch)) :]))
    with blaming(str(path)):
        _check(mdp, family)
    return family._replace(names=list(names) if names else None)


def _check(mdp: MDP, family: Family) -> None:
    """Now, and not hours into the run."""
    step = max(1, _CHECKED_AT_ONCE // (mdp.n_states * mdp.n_actions))
    for first in range(0, family.size, step):
        part = np.asarray(family.take(first, step))
        checks.check_policy(mdp.structure, part, first, (family.size,))
