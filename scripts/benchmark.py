"""Time jaxbellman beside its peers. `--help` lists the options; docs/performance.md has the method."""

import dataclasses
import json
import multiprocessing
import os
import platform
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Literal

# Peers get OpenBLAS at its best, and a share of the card. Both must be set before the imports.
for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_name, None)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import cyclopts  # noqa: E402
import jax  # noqa: E402
import numpy as np  # noqa: E402
from bench import ceilings, cpu_peers, gpu_peers, report, timing, workloads  # noqa: E402
from bench.problem import Problem  # noqa: E402

import jaxbellman as jb  # noqa: E402

SUITES = {"cpu": (workloads.CPU, cpu_peers.PEERS), "gpu": (workloads.GPU, gpu_peers.PEERS)}


def main(
    *names: str,
    suite: Literal["cpu", "gpu"] = "cpu",
    states: float = 1.0,
    policies: float = 1.0,
    seed: int = 0,
    peer_seconds: float = 2.0,
    peers: bool = True,
    out: Path = Path("runs/benchmark"),
) -> None:
    """Run each workload in a fresh process, and write a table, JSON and a chart.

    Args:
        names: The workloads to run; all of the suite by default.
        suite: Which workloads and peers. Either runs on JAX's default device.
        states: A factor on the number of states of generated models.
        policies: A factor on the number of policies.
        seed: For models and policies.
        peer_seconds: How long to time each peer for. A slow one is scaled from some of the pairs.
        peers: Whether to time the peers.
        out: The folder for the results.
    """
    if unknown := set(names) - SUITES[suite][0].keys():
        raise SystemExit(f"No workload {min(unknown)!r}; there are {', '.join(SUITES[suite][0])}.")
    out.mkdir(parents=True, exist_ok=True)
    options = {"suite": suite, "states": states, "policies": policies, "seed": seed}
    results: dict[str, Any] = {
        "options": options,
        "machine": _apart(describe_machine),
        "workloads": [],
    }
    for name in names or SUITES[suite][0]:
        row = _apart(
            run_workload, name, suite, states, policies, seed, peer_seconds if peers else 0
        )
        results["workloads"].append(row)
        print(report.progress(row), flush=True)
        ratios = [row["ratio"] for row in results["workloads"] if row["ratio"]]
        results["geometric_mean"] = statistics.geometric_mean(ratios) if ratios else None
        (out / f"{suite}.json").write_text(json.dumps(results, indent=1))
    print(report.table(results))
    if peers:
        report.chart(results, out / f"{suite}.png")


def _apart(function: Any, *arguments: Any) -> Any:
    """In a process of its own, so that first calls and peak memory are its own too."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def describe_machine() -> dict[str, Any]:
    return {
        "device": jax.devices()[0].device_kind,
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "jax": jax.__version__,
        **ceilings.measure(),
    }


def run_workload(
    name: str, suite: str, states: float, count: float, seed: int, peer_seconds: float
) -> dict[str, Any]:
    # With x64 on, results stay on the card, as the peers' do.
    jax.config.update("jax_enable_x64", suite == "gpu")
    began = time.perf_counter()
    workload, peers = SUITES[suite][0][name], SUITES[suite][1]
    mdp, gammas = workload.model(states, seed), np.array(workload.gammas)
    policies = workload.policies(mdp, max(1, round(count * workload.n_policies)), seed + 1)

    first_call, result = timing.once(lambda: jb.evaluate(mdp, policies, gammas))
    method, steps, last = result.method, int(result.steps.max()), np.asarray(result.values[-1])
    values, bounds = np.asarray(result.values[:4]), np.asarray(result.error_bound[:4])
    del result
    seconds = timing.warm(lambda: jb.evaluate(mdp, policies, gammas))
    row = {
        "name": name,
        "states": mdp.n_states,
        "policies": len(policies),
        "gammas": len(gammas),
        "method": method,
        "steps": steps,
        "seconds": seconds,
        "first_call": first_call,
        "peak_bytes": timing.peak_memory(),
        "floor": workload.floor,
    }
    problem = Problem(mdp, workload.can_factorise)
    row["error"] = problem.relative_error(policies[-1], gammas, last)
    if not row["error"] <= timing.ACCURACY:
        raise AssertionError(f"{name}: jaxbellman's residual allows an error of {row['error']:.1e}")
    row |= ceilings.of_workload(mdp, problem, policies, row)

    rewards = np.array([np.abs(problem.rewards_of(policy)).max() for policy in policies[:4]])
    truth = timing.Truth(values, bounds, np.maximum(np.abs(values).max(axis=-1), rewards[:, None]))
    times = (
        timing.time_peers(peers, problem, policies, gammas, truth, peer_seconds)
        if peer_seconds
        else []
    )
    best = min(
        (peer for peer in times if peer.is_right), key=lambda peer: peer.seconds, default=None
    )
    return row | {
        "peers": [dataclasses.asdict(peer) | {"right": peer.is_right} for peer in times],
        "fastest_peer": best and best.name,
        "peer_seconds": best and best.seconds,
        "ratio": best and best.seconds / seconds,
        "wall_seconds": time.perf_counter() - began,
    }


if __name__ == "__main__":
    cyclopts.run(main)
