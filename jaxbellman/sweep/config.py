"""The keys of a sweep's config, and how a TOML file becomes one."""

import itertools
import json
import math
import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta

from jaxbellman.errors import InvalidInputError

MOST_VARIANTS = 100_000
MOST_GAMMAS = 100_000
MOST_IN_RANGE = 10_000_000

Count = Annotated[int, Meta(ge=1)]
Index = Annotated[int, Meta(ge=0)]
Gamma = Annotated[float, Meta(ge=0, le=1)]
Tolerance = Annotated[float, Meta(ge=0, le=1e300)]


class Section(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    def _require_one_of(self, *keys: str) -> None:
        if sum(getattr(self, key) is not None for key in keys) != 1:
            raise ValueError(f"give exactly one of {', '.join(keys)}")


class Model(Section, frozen=True):
    problem: str | None = None
    file: str | None = None
    gymnasium: str | None = None
    options: dict[str, Any] = {}

    def __post_init__(self) -> None:
        self._require_one_of("problem", "file", "gymnasium")


class Range(Section, frozen=True):
    """Evenly spaced numbers, with both ends."""

    start: float
    stop: float
    count: Annotated[int, Meta(ge=2, le=MOST_IN_RANGE)]


Numbers = Annotated[list[float], Meta(min_length=1)] | Range


class Kind(Section, tag_field="kind", frozen=True):
    """A family of policies."""


class Dirichlet(Kind, tag="dirichlet", frozen=True):
    count: Annotated[int, Meta(ge=1, le=4_000_000_000)]
    seed: Index = 0
    concentration: Annotated[float, Meta(gt=0, le=1e300)] = 1.0


class AllDeterministic(Kind, tag="all_deterministic", frozen=True):
    count: Count | None = None


class Uniform(Kind, tag="uniform", frozen=True):
    pass


class Optimal(Kind, tag="optimal", frozen=True):
    """One for each gamma of the sweep."""


class EpsilonGreedy(Kind, tag="epsilon_greedy", frozen=True):
    epsilons: Numbers
    base: str = "optimal"


class Softmax(Kind, tag="softmax", frozen=True):
    temperatures: Numbers
    base: str = "optimal"


class Mixture(Kind, tag="mixture", frozen=True):
    first: str
    second: str
    weights: Numbers


class Threshold(Kind, tag="threshold", frozen=True):
    thresholds: Annotated[list[float | list[float]], Meta(min_length=1)] | Range
    actions: list[Index] | None = None


class PolicyFile(Kind, tag="file", frozen=True):
    file: str
    options: dict[str, Any] = {}


Policies = (
    Dirichlet
    | AllDeterministic
    | Uniform
    | Optimal
    | EpsilonGreedy
    | Softmax
    | Mixture
    | Threshold
    | PolicyFile
)
_KINDS = {kind.__struct_config__.tag: kind for kind in get_args(Policies)}


class Gammas(Section, frozen=True):
    """A list, or a range over which 1 - gamma is log-spaced."""

    values: Annotated[list[Gamma], Meta(min_length=1, max_length=MOST_GAMMAS)] | None = None
    start: Annotated[float, Meta(ge=0, lt=1)] | None = None
    stop: Annotated[float, Meta(ge=0, lt=1)] | None = None
    count: Annotated[int, Meta(ge=2, le=MOST_GAMMAS)] | None = None

    def __post_init__(self) -> None:
        if (self.start, self.stop, self.count).count(None) != (3 if self.values else 0):
            raise ValueError("give either values, or all of start, stop and count")

    def resolve(self) -> list[float]:
        if self.values:
            return self.values
        # In decimal, so that 0.99 is exactly the 0.99 that a user would type, on any machine.
        first, last = (1 - Decimal(repr(gamma)) for gamma in (self.start, self.stop))
        count = self.count or 0
        ratio = (last / first) ** (Decimal(1) / (count - 1))
        return [float(1 - first * ratio**step) for step in range(count)]


class Solver(Section, frozen=True):
    """Options of `evaluate`."""

    method: str = "auto"
    rtol: Tolerance = 1e-8
    atol: Tolerance = 0.0
    max_steps: Count | None = None
    horizon: Index | None = None


class Output(Section, frozen=True):
    values: bool = False
    q: bool = False
    variance: bool = False
    regret: bool = False
    chunk: Count | None = None  # policies in one file


class Config(Section, frozen=True):
    """Paths stay as they were written, so that a project can move and still resume."""

    model: Model
    policies: Policies
    gammas: Gammas
    grid: dict[str, Annotated[list[Any], Meta(min_length=1)]] = {}
    solver: Solver = Solver()
    output: Output = Output()

    def points(self) -> list[dict[str, Any]]:
        """Every combination of the grid's values. The last key changes fastest."""
        combinations = itertools.product(*self.grid.values())
        return [dict(zip(self.grid, values, strict=True)) for values in combinations]

    def at(self, point: Mapping[str, Any]) -> "Config":
        """The config of one variant."""
        varied = msgspec.to_builtins({"model": self.model, "policies": self.policies})
        changed = _convert(_assign(varied, point) | {"gammas": {"values": [0.0]}})
        return msgspec.structs.replace(self, model=changed.model, policies=changed.policies)


def read_config(
    source: Path | Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> Config:
    """From a TOML file or its tables. `overrides` has dotted keys, such as "policies.count"."""
    if isinstance(source, Path):
        try:
            source = tomllib.loads(source.read_text(encoding="utf-8-sig"))
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise InvalidInputError(f"{source} is not valid TOML: {error}") from None
    overrides = overrides or {}
    tables = _assign(source, overrides)
    if not isinstance(tables.setdefault("grid", {}), dict):
        raise InvalidInputError("grid must be a table")
    grid = dict(flatten(tables["grid"]))
    _check_grid(grid, overrides)
    # The grid may supply a key that is required.
    tables = _assign(tables, {key: values[0] for key, values in grid.items()})
    config = _convert(tables | {"grid": grid})
    gammas = config.gammas.resolve()
    _refuse_repeats("gammas", gammas)
    return msgspec.structs.replace(config, gammas=Gammas(gammas))


def parse_override(text: str) -> tuple[str, Any]:
    """`key=value`, where the value is TOML or else plain text."""
    key, equals, value = text.partition("=")
    if not equals:
        raise InvalidInputError(f"--set {text} must be key=value, such as policies.count=100")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value.strip()


def flatten(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested tables, under dotted keys."""
    if not isinstance(tree, Mapping):
        yield path, tree
        return
    for key, value in tree.items():
        yield from flatten(value, f"{path}.{key}" if path else key)


def _plain(tree: Any) -> Any:
    """A copy as the manifest will hold it. From Python it may have arrays, tuples and paths."""

    def convert(value: Any) -> Any:
        if isinstance(value, Mapping | range):
            return dict(value) if isinstance(value, Mapping) else list(value)
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return json.loads(json.dumps(tree, default=convert))


def _assign(original: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    tables = _plain(original)
    for path, value in _plain(changes).items():
        if path == "gammas.values":
            tables["gammas"] = {}  # a list takes the place of a range
        *parents, key = path.split(".")
        table = tables
        for parent in parents:
            table = table.setdefault(parent, {})
            if not isinstance(table, dict):
                raise InvalidInputError(f"{path} cannot be set: {parent} is not a table")
        table[key] = value
    return tables


def _check_grid(grid: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    for key, values in grid.items():
        if not key.startswith(("model.", "policies.")):
            raise InvalidInputError(
                f"grid.{key}: a grid varies keys of model and policies by their whole path, "
                "such as model.options.seed or policies.seed"
            )
        if not isinstance(values, list) or not values:
            raise InvalidInputError(f"grid.{key} is {values!r}; it must be a list of values")
        if key in overrides:
            raise InvalidInputError(
                f"{key} is varied by the grid; set grid.{key} to a list instead"
            )
        _refuse_repeats(f"grid.{key}", list(map(repr, values)))
    if (size := math.prod(map(len, grid.values()))) > MOST_VARIANTS:
        raise InvalidInputError(f"grid has {size:,} variants; the most is {MOST_VARIANTS:,}")


def _refuse_repeats(key: str, values: list[Any]) -> None:
    [(value, times)] = Counter(values).most_common(1)
    if times > 1:
        raise InvalidInputError(f"{key} has {value} more than once")


def _convert(tables: dict[str, Any]) -> Config:
    policies = tables.get("policies")
    if isinstance(policies, dict):
        kind = policies.setdefault("kind", "file" if "file" in policies else None)
        if not isinstance(kind, str) or kind not in _KINDS:
            raise InvalidInputError(
                f"policies.kind is {'missing' if kind is None else repr(kind)}; give "
                f"policies.file, or one of {', '.join(name for name in _KINDS if name != 'file')}"
            )
    try:
        return msgspec.convert(tables, Config)
    except msgspec.ValidationError as error:
        raise InvalidInputError(_explain(str(error), tables)) from None


def _explain(message: str, tables: dict[str, Any]) -> str:
    """Put the key's whole path first and, for an unknown key, list the known ones."""
    cause, _, place = message.partition(" - at `$.")
    place = place.removesuffix("`")
    field = re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", cause)
    if not field:
        return f"{place}: {cause[0].lower()}{cause[1:].replace(' | null', '')}"
    path = f"{place}.{field[2]}".lstrip(".")
    if field[1] == "missing required":
        return f"{path} is missing"
    sections = {"": Config, "model": Model, "gammas": Gammas, "solver": Solver, "output": Output}
    section = _KINDS[tables[place]["kind"]] if place == "policies" else sections.get(place, Range)
    known = ("kind",) * (place == "policies") + section.__struct_fields__
    return f"{path} is not a known key; {place or 'a config'} takes {', '.join(known)}"
