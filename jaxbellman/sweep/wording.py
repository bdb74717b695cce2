"""The words that the terminal and the report share."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbellman.sweep.manifest import Manifest, Run, Variant
from jaxbellman.sweep.results import Results


def overview(manifest: Manifest) -> list[tuple[str, str]]:
    config, variants = manifest.config, manifest.variants

    def span(field: str) -> str:
        sizes = [getattr(variant, field) for variant in variants]
        return " to ".join(f"{size:,}" for size in sorted({min(sizes), max(sizes)}))

    def names(fixed: Any, *keys: str) -> str:
        varied = next((config.grid[key] for key in keys if key in config.grid), [fixed])
        return ", ".join(map(str, varied))

    model = config.model.problem or config.model.file or config.model.gymnasium
    model = names(model, "model.problem", "model.file", "model.gymnasium")
    kind = getattr(config.policies, "file", config.policies.__struct_config__.tag)
    kind = names(kind, "policies.kind", "policies.file")
    gammas = counted(len(manifest.gammas), "gamma")
    grid = f", in each of {counted(len(variants), 'variant')}" if config.grid else ""
    return [
        ("Model", f"{model}: {span('n_states')} states, {span('n_actions')} actions"),
        ("Policies", f"{span('n_policies')} ({kind}) at {gammas}{grid}"),
        ("Pairs", f"{manifest.n_pairs:,}"),
    ]


def outcome(results: Results) -> list[tuple[str, str]]:
    summaries, failures, n_stored = results.summaries.values(), results.failures, results.n_stored
    causes = "".join(f"; {count:,} {status}" for status, count in failures.items())
    largest = np.max([summary.largest_bound for summary in summaries], initial=0)
    return [
        ("Converged", f"{n_stored - failures.total():,} of {n_stored:,}{causes}"),
        ("Largest error bound", f"{largest:.1e}"),
        ("Method", ", ".join(sorted({name for summary in summaries for name in summary.methods}))),
        ("Device", "; ".join(dict.fromkeys(map(name_devices, results.manifest.runs)))),
    ]


def name_point(variant: Variant) -> str:
    return ", ".join(f"{key} = {value!r}" for key, value in variant.point.items())


def name_policy(variant: Variant, policy: int) -> str:
    if policy < 0:
        return "-"
    name = variant.policy_names[policy] if variant.policy_names else str(policy)
    return name if name.isprintable() else repr(name)


def name_devices(run: Run) -> str:
    counts = Counter(run.devices).items()
    kinds = ", ".join(f"{n} x {kind}" if n > 1 else kind for kind, n in counts)
    return f"{kinds} in each of {run.processes} processes" if run.processes > 1 else kinds


def name_gammas(gammas: Sequence[float]) -> list[str]:
    """With as few digits as tell them apart, from each other and from 1."""
    for digits in range(6, 17):
        names = [f"{gamma:.{digits}g}" for gamma in gammas]
        if len({*names, "1"}) == len({*gammas, 1.0}):
            return names
    return list(map(repr, gammas))


def name_number(number: float, digits: int = 7) -> str:
    return "-" if math.isnan(number) else f"{number:.{digits}g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
