"""The library's main call."""

from typing import Any

from jaxbellman.errors import InvalidInputError
from jaxbellman.evaluation import call, episodes, finite
from jaxbellman.evaluation.result import Evaluation
from jaxbellman.evaluation.settings import Settings
from jaxbellman.model.mdp import MDP


def evaluate(
    mdp: MDP,
    policy: Any,
    gamma: Any,
    *,
    method: str = "auto",
    rtol: float = 1e-8,
    atol: float = 0.0,
    max_steps: int | None = None,
    initial_values: Any = None,
    horizon: int | None = None,
    throw: bool = True,
) -> Evaluation:
    """Solve v = r_pi + gamma P_pi v for every policy at every gamma, and bound the error.

    Args:
        mdp: The model.
        policy: Probabilities [*B, S, A] as floats, or actions [*B, S] as integers.
        gamma: Discount factors from 0 to 1, of any shape *G.
        method: "auto", or the name of a solver.
        rtol: With `atol`: a member has converged once `error_bound <= atol + rtol * scale`, where
            scale is the larger of max |v| and the largest expected absolute one-step reward.
        atol: See `rtol`.
        max_steps: The most sweeps and direct solves for one member. Ten million by default.
        initial_values: A guess that broadcasts to [*B, *G, S].
        horizon: Count only the rewards of this many steps.
        throw: Whether a member that misses its tolerance raises `ConvergenceError`, or is NaN under
            tracing. Otherwise it has its best values and their true bound.
    """
    settings = Settings(method, rtol, atol, max_steps, throw)
    if horizon is None:
        return call.run(episodes.solve, mdp, policy, gamma, settings, starts=initial_values)
    if initial_values is not None or method not in ("auto", "sweeps"):
        raise InvalidInputError("a finite horizon takes neither initial_values nor a direct method")
    by_sweeps = settings._replace(method="sweeps")
    return call.run(finite.solve, mdp, policy, gamma, by_sweeps, horizon=horizon)
