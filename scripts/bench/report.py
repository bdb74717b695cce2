"""The benchmark's results as text and as a chart."""

from pathlib import Path
from typing import Any


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def beside_peer(name: str, seconds: float, peer: str, peer_seconds: float) -> str:
    """One row of a table, in milliseconds."""
    ratio = peer_seconds / seconds
    return f"| {name} | {seconds * 1e3:.3g} | {peer} | {peer_seconds * 1e3:.3g} | {ratio:.2f}x |"


def progress(row: dict[str, Any]) -> str:
    peers = (
        f"\n    {peer['name']}: {peer['seconds']:.3g} s"
        + ("" if peer["right"] else f", off by {peer['error']:.0e}")
        for peer in row["peers"]
    )
    return f"{row['name']}: {row['seconds']:.3g} s by {row['method']}{''.join(peers)}"


def table(results: dict[str, Any]) -> str:
    machine = results["machine"]

    def cells(row: dict[str, Any]) -> list[str]:
        least = max(row["bytes"] / machine["bytes_per_second"], row["flops"] / machine["flops"])
        compared = ["", "", ""]
        if row["ratio"]:
            compared = [row["fastest_peer"], f"{row['peer_seconds']:.3g}", f"{row['ratio']:.1f}x"]
        return [
            row["name"],
            row["method"],
            f"{row['seconds']:.3g}",
            *compared,
            f"{row['floor']:g}x",
            f"{row['first_call']:.2f}",
            f"{row['peak_bytes'] / 1e9:.1f}",
            f"{least / row['seconds']:.1%}",
        ]

    header = [
        "Workload",
        "Method",
        "Seconds",
        "Fastest peer",
        "Its seconds",
        "Ratio",
        "Floor",
        "First call, s",
        "Peak GB",
        "Of ceiling",
    ]
    lines = [
        "",
        f"{machine['device']}, {machine['cores']} cores, JAX {machine['jax']}: "
        f"copies {machine['bytes_per_second'] / 1e9:.0f} GB/s, "
        f"multiplies {machine['flops'] / 1e9:.0f} GFLOP/s",
        markdown(header, [cells(row) for row in results["workloads"]]),
    ]
    for row in results["workloads"]:
        for kind, rate in row.get("backup", {}).items():
            lines.append(
                f"One backup of {row['name']}: {rate / machine[kind]:.0%} of the machine's "
                f"{kind.replace('_', ' ')}"
            )
        whole_runs = [peer["seconds"] + peer["compiling"] for peer in row["peers"] if peer["right"]]
        if whole_runs:
            lines.append(
                f"First call of {row['name']}: {row['first_call'] / min(whole_runs):.2f} times the "
                f"quickest whole run of a peer, {min(whole_runs):.3g} s with its compilation"
            )
    if results["geometric_mean"]:
        lines.append(f"Geometric mean: {results['geometric_mean']:.1f}x")
    return "\n".join(lines)


def chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = sorted(
        (row for row in results["workloads"] if row["ratio"]), key=lambda row: row["ratio"]
    )
    figure = Figure(figsize=(7, 1.2 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    names = [row["name"] for row in rows]
    bars = axes.barh(names, [row["ratio"] for row in rows], color="#3b6ea5", log=True)
    axes.bar_label(
        bars, [f" {row['ratio']:.3g}x {row['fastest_peer']}" for row in rows], fontsize=8
    )
    axes.set_xlim(1, 12 * max((row["ratio"] for row in rows), default=1))
    axes.set_xlabel(f"times faster than the fastest peer ({results['machine']['device']})")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)
