"""Time `method="auto"` beside every explicit method, on inputs of many kinds."""

import bench  # noqa: F401  (sets the environment first)

# isort: split
import math
import statistics

import cyclopts
import jax
import numpy as np
from bench import report, spread, timing

import jaxbellman as jb
from jaxbellman.solvers import candidates, hardware
from jaxbellman.solvers.job import Job, Shape

_HOPELESS = 4  # a method that would take this many times as long as auto is not run


def main(*names: str, states: float = 1.0, seed: int = 0) -> None:
    """Print a table.

    Args:
        names: The inputs to run; all by default.
        states: A factor on the number of states of the larger models.
        seed: For models and policies.
    """
    cases, rows, ratios = spread.cases(states, seed), [], []
    for name in names or cases:
        chosen, times = compare(cases[name], seed)
        auto = times.pop("auto")
        best = min(times, key=lambda method: times[method])
        # Where no explicit method comes near, auto is the best there is.
        ratios.append(auto / times[best] if math.isfinite(times[best]) else 1.0)
        rows.append(
            [
                name,
                chosen,
                f"{auto * 1e3:.3g}",
                best,
                f"{times[best] * 1e3:.3g}",
                f"{ratios[-1]:.2f}",
            ]
        )
        print(
            *rows[-1],
            {method: float(f"{time * 1e3:.3g}") for method, time in times.items()},
            flush=True,
        )
        jax.clear_caches()
    print(report.markdown(["Input", "Auto", "ms", "Best explicit", "ms", "Ratio"], rows))
    print(f"Worst ratio {max(ratios):.2f}, geometric mean {statistics.geometric_mean(ratios):.2f}")


def compare(case: spread.Case, seed: int) -> tuple[str, dict[str, float]]:
    mdp = case.model()
    policies = case.policies(mdp, case.n_policies, seed + 1)

    def run(method: str, max_steps: int | None = None) -> jb.Evaluation:
        return jb.evaluate(
            mdp, policies, case.gammas, method=method, max_steps=max_steps, throw=method == "auto"
        )

    chosen = run("auto").method
    times = {"auto": timing.warm(lambda: run("auto"), 0.3)}
    shape = Shape(case.n_policies, case.n_gammas, policies.ndim == 2)
    job = Job(mdp.structure, hardware.hardware_of(jax.devices()[0]), shape, 2**31)
    allowance = _HOPELESS * 2e9 * times["auto"] / case.n_policies
    limits = {"sweeps": max(100, int(allowance / candidates.sweeps(job).time))}
    for method, propose in {"sweeps": None, **candidates.DIRECT}.items():
        if propose and not ((candidate := propose(job)) and candidate.time < allowance):
            continue
        finishes = np.all(run(method, limits.get(method)).converged)
        times[method] = (
            timing.warm(lambda method=method: run(method), 0.3) if finishes else math.inf
        )
    return chosen, times


if __name__ == "__main__":
    cyclopts.run(main)
