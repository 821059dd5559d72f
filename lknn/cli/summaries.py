"""A summary is the few lines that a command prints on stdout when it ends."""

from collections.abc import Mapping
from typing import Any

import typer

from lknn.reports.formatting import (
    change_in_words,
    filter_in_words,
    percent,
    up_to_one,
    vote_in_words,
)
from lknn.reports.scores import SCORINGS


def show_index(index: Mapping[str, Any]) -> None:
    """Print the description of an index, after any notes from its build."""
    kinds = {
        "classification": f"classifier of {index['label']!r}, {index['classes']:,} classes",
        "regression": f"regressor of {index['target']!r}",
        "search": "plain index",
    }
    power = f" (p = {index['p']:g})" if index["p"] else ""
    method = [index["metric"] + power, f"k = {index['k']}"]
    method += [vote_in_words(index)] if index["task"] != "search" else []
    method += [f"scale {index['scale']}"]
    if shares := index["pca_variance"]:
        method += [f"PCA to {len(shares)} ({sum(shares):.1%} of the variance)"]
    learned = {}
    if distance := index["distance"]:
        columns = ", ".join(own["column"] for own in distance["influence"][:3])
        why = "no map beat it" if distance["losses"] else "there is too little to learn from"
        how = {"none": f"the plain one, since {why}", "linear": "a linear map"}
        learned["Distance"] = how.get(distance["map"], "a network") + f", led by {columns}" * bool(
            columns
        )
    engine = f"{index['engine']} (exact)"
    if (router := index["router"]) and index["engine"] == "learned":
        origin = f"trained on {router['device']}" if router["network"] else "no network needed"
        if (saved := router["network_saved"]) is not None:
            origin += f", which saves {saved:.0%} of the scan" if saved > 0 else ", to no gain"
        engine = (
            f"learned, about {router['scanned_per_query']:,.0f} rows a query for recall "
            f"{index['recall']:g}; {origin}"
        )
    unchanged = ", unchanged: same files and options" if index.get("changed") is False else ""
    unchanged = ", already compact" if unchanged and "still_read" in index else unchanged
    scored = {}
    if checked := index["validation"]:
        name, show = ("Accuracy", _share) if checked["scoring"] == "accuracy" else ("R2", up_to_one)
        scored[name] = f"{show(checked['score'])} on {checked['rows']:,} validation rows"
    for note in index.get("notes", ()):
        _show({"Note": note})
    _show(
        {
            "Kind": kinds[index["task"]],
            "Rows": f"{index['rows']:,} x {index['columns']:,} columns"
            + _counts(**{n: index[n] for n in ("dropped", "imputed", "excluded", "superseded")}),
            **_upkeep(index),
            "Method": ", ".join(method),
            **learned,
            "Engine": engine,
            "Layout": f"{index['partitions']:,} partition(s), {index['cells']:,} cells, "
            f"{index['bytes'] / 1e6:,.1f} MB",
            **scored,
            "Version": index["version"] + unchanged,
            "Index": index["path"],
        }
    )


def _upkeep(index: Mapping[str, Any]) -> dict[str, str]:
    """Give the lines on an index's carried columns, repeated ids and changes, where it has any."""
    change, lines = index["change"], {"Carried": ", ".join(index["carried"])}
    if repeated := index["repeated_ids"]:
        lines["Ids"] = (
            f"{repeated:,} row(s) share an id with a later one; --latest keeps only the last"
        )
    if index.get("changed", True) and (change["kind"] != "full" or change["reason"]):
        lines["Change"] = change_in_words(change)
    if index["segments"] > 1 or index["deleted"]:
        lines["Stored"] = f"{index['segments']} segment(s)" + (
            f", with {index['deleted']:,} deleted row(s) until `lknn compact`"
            * bool(index["deleted"])
        )
    if index["fitted_version"] != index["version"]:
        lines["Fitted"] = f"columns and scaling are those of version {index['fitted_version']}"
    return {name: text for name, text in lines.items() if text}


def show_report(report: Mapping[str, Any], out: str) -> None:
    """Print a job's notes and warnings, and then its main figures."""
    lines = _tuning(report) if report["job"] == "tune" else _answers(report, out)
    for note in report["notes"]:
        _show({"Note": note})
    for problem in report["attention"]:
        _show({"Warning": problem})
    _show(lines | {"Report": f"{out}/report.html"})


def _tuning(report: Mapping[str, Any]) -> dict[str, str]:
    best = report["best"]
    how = f"{report['folds']} folds" if report["folds"] else f"a holdout of {report['holdout']:.0%}"
    name, _, is_share = SCORINGS[report["scoring"]]
    show, balanced = _share if is_share else _error, best["class_weight"] == "balanced"
    return {
        "Tried": f"{len(report['candidates'])} candidates on {report['rows']:,} rows, by {how}",
        "Best": f"-k {best['k']} --weights {best['weights']} --metric {best['metric']}"
        + " --class-weight balanced" * balanced,
        name: f"{show(best['score'])} (spread {show(best['spread'])})",
    }


def _answers(report: Mapping[str, Any], out: str) -> dict[str, str]:
    recall, files = report["recall"], [file for file in report["files"] if not file["error"]]
    origin = "of the index" if report["job"] == "inspect" else f"from {len(files):,} file(s)"
    if withheld := report.get("unsure", 0) + report.get("too_far", 0):
        origin = f"answered of {report['rows'] + withheld:,} {origin}"
    lines = {
        "Rows": f"{report['rows']:,} {origin}, in {report['seconds']:.1f} s"
        + _counts(
            unanswered=report["unanswered"],
            imputed=report["imputed"],
            unsure=report.get("unsure", 0),
            far=report.get("too_far", 0),
        ),
        # A full scan passes over deleted rows too, which the index's size leaves out.
        "Engine": f"{report['engine']}, "
        f"{min(report['scanned_per_query'], report['index']['rows']):,.0f} of "
        f"{report['index']['rows']:,} rows compared with a query",
        "Recall": "1 (exact)",
    }
    if recall["sample"]:
        target = "" if recall["target"] is None else f"; target {recall['target']:g}"
        lines["Recall"] = (
            f"{up_to_one(recall['measured'])} measured on {recall['sample']:,} queries "
            f"(95%: {recall['low']:.4f} to {recall['high']:.4f}){target}"
        )
    if wanted := report["filter"]:
        lines["Filter"] = f"{filter_in_words(wanted)}; {wanted['rows']:,} row(s) can pass"
    if report["job"] == "neighbors" and report["radius"] is not None:
        lines["Found"] = (
            f"{report['neighbors']:,} neighbour(s); none for {report['without_neighbors']:,} row(s)"
        )
    if "accuracy" in report:
        lines["Accuracy"] = f"{_share(report['accuracy'])} of {report['labelled']:,} labelled rows"
        if report["roc_auc"] is not None:
            balanced, area = _share(report["balanced_accuracy"]), up_to_one(report["roc_auc"])
            lines["Classes"] = f"balanced accuracy {balanced}, ROC AUC {area}"
    if "rmse" in report:
        fit = "" if report["r2"] is None else f", R2 {up_to_one(report['r2'])}"
        lines["RMSE"] = f"{_error(report['rmse'])} (MAE {_error(report['mae'])}{fit})"
    if "suspects" in report:
        lines["Doubtful"] = f"{report['suspects']['rows']:,} row(s) disagree with their neighbours"
    if copies := report.get("duplicates"):
        lines["Copies"] = (
            f"{copies['rows']:,} row(s) repeat another, in {copies['groups']:,} group(s)"
        )
    if earlier := [entry["output"] for entry in report["earlier_results"]]:
        more = f" and {len(earlier) - 3:,} more" if len(earlier) > 3 else ""
        lines["Earlier"] = f"{', '.join(earlier[:3])}{more}: not from this run"
    return lines | {"Results": files[0]["output"] if len(files) == 1 else out}


def _share(score: float) -> str:
    return percent(score, 2)


def _error(error: float) -> str:
    return f"{error:.6g}"


def _counts(**counts: int) -> str:
    """List the counts that are not zero, as in " (3 dropped)", or return "" if all are."""
    found = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    return f" ({found})" if found else ""


def _show(lines: Mapping[str, str]) -> None:
    for name, text in lines.items():
        typer.echo(f"{typer.style(name.ljust(9), bold=True)} {text}")
