"""The machine, and the benchmarks' results as Markdown and as a plot."""

import contextlib
import os
import platform
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

LIBRARIES = ["FAISS IVF", "FAISS fast scan", "ScaNN", "LoRANN"]


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{named[1] if named else platform.processor()}, {os.cpu_count()} cores"


def peak_memory(pid: int) -> int:
    """In bytes; 0 once the process has ended. getrusage would give a parent's peak too."""
    with contextlib.suppress(OSError, IndexError):
        return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
    return 0


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def search_tables(results: dict[str, Any]) -> str:
    sets, parts = results["approximate"], [f"{results['hardware']}; one thread, k = 10.\n"]
    for target in next(iter(sets.values()))["targets"] if sets else ():
        parts += [f"Queries a second at recall {target}:\n", _rates(sets, target)]
    if sets:
        parts += ["Builds:\n", _builds(sets), "Rows scanned for a query:\n", _gains(sets)]
    if results["exact"]:
        parts += ["Exact search, queries a second:\n", _exact(results["exact"])]
    for name, result in [*sets.items(), *results["exact"].items()]:
        parts += [
            f"{peer} did not run on {name}: {why}\n" for peer, why in result["missing"].items()
        ]
    return "\n".join(parts)


def _quickest(rates: dict[str, Any], library: str) -> str | None:
    own = [label for label in rates if label.startswith(f"{library}|")]
    return max(own, key=lambda label: rates[label]["rate"], default=None)


def _rates(sets: dict[str, Any], target: str) -> str:
    rows, ratios = [], []
    for name, result in sets.items():
        rates = result["targets"][target]
        ours, cells = rates["lknn"], []
        for library in LIBRARIES:
            label = _quickest(rates, library)
            absent = "not run" if library in result["missing"] else "never reached"
            cells.append(f"{rates[label]['rate']:,.0f}" if label else absent)
        best = max((point["rate"] for label, point in rates.items() if label != "lknn"), default=0)
        ratios.append(ours["rate"] / best if best else float("inf"))
        own = [f"{ours['rate']:,.0f}", f"{ours['recall']:.4f}", f"{result['check'][target]:.2f} s"]
        rows.append([name, *own, *cells, f"**{ratios[-1]:.1f}x**"])
    header = ["Set", "lknn", "Its recall", "Its check", *LIBRARIES, "lknn / best"]
    return table(header, rows) + f"\nGeometric mean: {statistics.geometric_mean(ratios):.1f}x.\n"


def _builds(sets: dict[str, Any]) -> str:
    rows = []
    for name, result in sets.items():
        rates, (count, width) = next(iter(result["targets"].values())), result["shape"]
        cells = []
        for label in ["lknn", *(_quickest(rates, library) for library in LIBRARIES)]:
            index = result["indexes"].get(label)
            cells.append(
                f"{index['build_seconds']:.0f} s, "
                f"{index['index_bytes'] / (4 * count * width):.2f}x, "
                f"{index['peak_bytes'] / 1e9:.1f} GB"
                if index
                else ""
            )
        rows.append([name, *cells])
    return table(["Time, size / float32 rows, peak memory", "lknn", *LIBRARIES], rows)


def _gains(sets: dict[str, Any]) -> str:
    rows = [
        [name, target, f"{gain[1]:,.0f}", f"{gain[0]:,.0f}", f"{1 - gain[0] / gain[1]:.0%}"]
        for name, result in sets.items()
        for target, gain in result["gain"].items()
        if gain
    ]
    return table(["Set", "Recall", "Nearest centroids", "Router", "Saved"], rows)


def _exact(sets: dict[str, Any]) -> str:
    libraries, rows = ["FAISS flat", "scikit-learn", "cKDTree", "pykdtree"], []
    for name, result in sets.items():
        rates = result["rates"]
        ours, other = rates["lknn"], rates.get("lknn other")
        best = max(rates[library]["rate"] for library in libraries if library in rates)
        rows.append(
            [
                f"{name}, {result['metric']}",
                f"{ours['rate']:,.0f} ({ours['setting']})",
                f"{other['rate']:,.0f}" if other else "",
                *(
                    f"{rates[library]['rate']:,.0f}" if library in rates else ""
                    for library in libraries
                ),
                f"**{ours['rate'] / best:.1f}x**",
            ]
        )
    return table(["Set", "lknn", "Its other engine", *libraries, "lknn / best"], rows)


def plot_rates(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    sets = results["approximate"]
    figure = Figure((3.4 * len(sets), 3.6), layout="constrained")
    for axes, (name, result) in zip(
        figure.subplots(1, len(sets), squeeze=False)[0], sets.items(), strict=True
    ):
        for library in ["lknn", *LIBRARIES]:
            indexes = (
                i for label, i in result["indexes"].items() if label.split("|")[0] == library
            )
            front: list[tuple[float, float]] = []
            for recall, rate in sorted(
                (p for index in indexes for p in index["swept"]), reverse=True
            ):
                if recall >= 0.75 and (not front or rate > front[-1][1]):
                    front.append((recall, rate))
            axes.plot(
                *zip(*front, strict=True) if front else ([], []),
                ".-",
                label=library,
                linewidth=2.5 if library == "lknn" else 1,
            )
        axes.set(title=name, xlabel="recall", yscale="log", xlim=(0.8, 1))
        axes.grid(alpha=0.3, which="both")
    figure.axes[0].set_ylabel("queries a second, one thread")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=6,
        frameon=False,
    )
    figure.savefig(path, dpi=100)
