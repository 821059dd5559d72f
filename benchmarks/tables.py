"""The machine, and the benchmarks' results as Markdown and as a plot."""

import contextlib
import os
import platform
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.datasets import EMBEDDINGS
from benchmarks.peers import LIBRARIES, SYMPHONY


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
    return "".join(map(row, [header, ["---"] * len(header), *rows]))


def row(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |\n"


def search_tables(results: dict[str, Any]) -> str:
    sets, parts = results["approximate"], [f"{results['hardware']}; searching on one thread.\n"]
    for workload in dict.fromkeys(name for own in sets.values() for name in own["workloads"]):
        parts += [f"{workload}, in queries a second:\n", _rates(sets, workload)]
    if sets:
        parts += [f"Builds, on {results['build_threads']} thread(s):\n", _builds(sets)]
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


def _libraries(sets: dict[str, Any]) -> list[str]:
    ran = {label.split("|")[0] for result in sets.values() for label in result["indexes"]}
    return [library for library in LIBRARIES if library in ran]


def _rates(sets: dict[str, Any], workload: str) -> str:
    sets = {name: result for name, result in sets.items() if workload in result["workloads"]}
    rows, ratios, libraries = [], {}, _libraries(sets)
    for name, result in sets.items():
        rates, check = (result["workloads"][workload][part] for part in ("rates", "check"))
        ours, cells = rates["lknn"], []
        for library in libraries:
            label = _quickest(rates, library)
            absent = "never reached" if library in _libraries({name: result}) else ""
            cells.append(f"{rates[label]['rate']:,.0f}" if label else absent)
        best = max((point["rate"] for label, point in rates.items() if label != "lknn"), default=0)
        ratios[name] = ours["rate"] / best if best else float("inf")
        own = [ours["setting"], f"{ours['rate']:,.0f}", f"{ours['recall']:.4f}", f"{check:.2f} s"]
        rows.append([name, *own, *cells, f"**{ratios[name]:.1f}x**"])
    text = table(
        ["Set", "Code", "lknn", "Its recall", "Its check", *libraries, "lknn / best"], rows
    )
    if embeddings := [ratio for name, ratio in ratios.items() if name in EMBEDDINGS]:
        text += (
            f"\nGeometric mean on the embeddings: {statistics.geometric_mean(embeddings):.1f}x.\n"
        )
    return text


def _builds(sets: dict[str, Any]) -> str:
    """Give each library's quickest build, and compare lknn's with SymphonyQG's."""
    rows, libraries = [], ["lknn", *_libraries(sets)]
    for name, result in sets.items():
        by_time = sorted(result["indexes"].items(), key=lambda item: -item[1]["seconds"])
        quickest = {label.split("|")[0]: index for label, index in by_time}
        cells = [
            f"{own['seconds']:.1f} s, {own['peak_bytes'] / 1e9:.1f} GB" if own else ""
            for own in map(quickest.get, libraries)
        ]
        graph = quickest.get(SYMPHONY)
        rows.append(
            [
                name,
                *cells,
                f"**{graph['seconds'] / quickest['lknn']['seconds']:.0f}x**" if graph else "",
            ]
        )
    return table(["Time, peak memory", *libraries, f"{SYMPHONY} / lknn"], rows)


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
    columns = min(len(sets), 4)
    lines = -(-len(sets) // columns)
    figure = Figure((3.4 * columns, 0.4 + 3.2 * lines), layout="constrained")
    panels = figure.subplots(lines, columns, squeeze=False).ravel()
    for axes, (name, result) in zip(panels, sets.items(), strict=False):
        for library in ["lknn", *_libraries(sets)]:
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
        ncols=7,
        frameon=False,
    )
    figure.savefig(path, dpi=100)
