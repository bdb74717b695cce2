"""Time jaxbellman beside its peers. docs/performance.md has the method."""

import bench  # noqa: F401  (sets the environment first)

# isort: split
import dataclasses
import json
import os
import platform
import statistics
import time
from pathlib import Path
from typing import Any, Literal

import cyclopts
import jax
import numpy as np
from bench import ceilings, cpu_peers, gpu_peers, report, timing, workloads
from bench.problem import Problem

import jaxbellman as jb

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
        "machine": timing.apart(describe_machine),
        "workloads": [],
    }
    for name in names or SUITES[suite][0]:
        row = timing.apart(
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

    evaluate = jb.evaluate  # imported here, outside the timing
    first_call, result = timing.once(lambda: evaluate(mdp, policies, gammas))
    method, steps, last = result.method, int(result.steps.max()), np.asarray(result.values[-1])
    sample = jax.tree.map(lambda field: np.array(field[:4]), result)
    del result
    seconds = timing.warm(lambda: evaluate(mdp, policies, gammas), 3.0)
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

    truth = timing.Truth.of(sample, problem, policies)
    times = (
        timing.time_peers(peers, problem, policies, gammas, truth, peer_seconds)
        if peer_seconds
        else []
    )
    best = timing.fastest(times)
    return row | {
        "peers": [dataclasses.asdict(peer) | {"right": peer.is_right} for peer in times],
        "fastest_peer": best and best.name,
        "peer_seconds": best and best.seconds,
        "ratio": best and best.seconds / seconds,
        "wall_seconds": time.perf_counter() - began,
    }


if __name__ == "__main__":
    cyclopts.run(main)
