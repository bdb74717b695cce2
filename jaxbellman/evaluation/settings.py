"""The options that public functions share, and how the inner layers get them."""

from typing import Any, NamedTuple, TypedDict

import numpy as np

from jaxbellman import inputs
from jaxbellman.errors import InvalidInputError
from jaxbellman.evaluation.episodes import NEAR_ONE
from jaxbellman.evaluation.request import Options
from jaxbellman.model import arguments
from jaxbellman.model.function import MOST_LISTED
from jaxbellman.model.mdp import MDP
from jaxbellman.numerics import float64
from jaxbellman.numerics.arrays import AnyArray, has_tracer
from jaxbellman.numerics.devices import device_for
from jaxbellman.solvers.choice import METHODS
from jaxbellman.solvers.hardware import hardware_of

DEFAULT_MAX_STEPS = 10_000_000
_MOST_STEPS = 2**31 - 1


class Keywords(TypedDict, total=False):
    """The options of `evaluate` that the functions built on it take too."""

    method: str
    rtol: float
    atol: float
    max_steps: int | None
    throw: bool


class Settings(NamedTuple):
    method: str = "auto"
    rtol: Any = 1e-8
    atol: Any = 0.0
    max_steps: int | None = None
    throw: bool = True

    def tolerance(self) -> tuple[Any, Any, int]:
        steps = DEFAULT_MAX_STEPS if self.max_steps is None else self.max_steps
        return (
            inputs.tolerance("rtol", self.rtol),
            inputs.tolerance("atol", self.atol),
            min(arguments.count("max_steps", steps), _MOST_STEPS),
        )

    def options(
        self, mdp: MDP, gamma: AnyArray, policy: Any = None, *others: Any, horizon: Any = None
    ) -> Options:
        """For a call with these arrays. It runs on the device that the policy is on."""
        if self.method not in METHODS:
            raise InvalidInputError(
                f"method is {self.method!r}; it must be one of {', '.join(METHODS)}"
            )
        traced = float64.is_traced(mdp, gamma, policy, self.rtol, self.atol, others)
        device = device_for(policy)
        return Options(
            self.method,
            device,
            throw=bool(self.throw),
            traced=traced,
            narrow=traced and not float64.enabled(),
            keep_on_device=float64.enabled() and not hardware_of(device).is_host,
            horizon=None if horizon is None else arguments.count("horizon", horizon, least=0),
            near_one=horizon is None and _may_be_near_one(mdp, gamma),
        )


def _may_be_near_one(mdp: MDP, gamma: AnyArray) -> bool:
    structure = mdp.structure
    # Under grad alone its value is known, which spares compiling the code for episodes.
    known = gamma.to_concrete_value() if has_tracer(gamma) else gamma
    if known is None:
        return structure.can_list  # or else a traced 1 is an invalid gamma
    known = np.asarray(known)
    highest = known[known <= 1].max(initial=0)
    if highest == 1 and not structure.can_list:
        raise InvalidInputError(
            "Without a discount the model's graph is analysed, which is limited to "
            f"{MOST_LISTED:,} outcomes. Use a gamma below 1."
        )
    return bool(highest == 1 or (highest > NEAR_ONE and structure.can_end and structure.can_list))
