"""These checks find what a report's reader should look at. Their sentences hold no user's text."""

from collections.abc import Iterable
from typing import Any

from lknn.reports.formatting import count, counted, percent

Report = dict[str, Any]

_MISSED_RECALL = 0.2  # the recall below which a class is all but missed
_JUDGED_ROWS = 5  # the fewest labelled rows on which a class or a score is judged
_JUDGED_FILE_ROWS = 30


def problems(report: Report) -> list[str]:
    """Return a sentence for each thing that went wrong, worst first."""
    if report["job"] == "tune":
        return _tuning_problems(report)
    if report.get("error"):
        return ["The job failed, and answered no row.", *_stale(report)]
    found = []
    if failed := sum(bool(file["error"]) for file in report["files"]):
        found.append(f"{count(failed)} of {counted(len(report['files']), 'file')} failed.")
    found += _stale(report)
    if report["unanswered"]:
        alone = report.get("without_neighbors")
        cause = (
            f" The filter, radius or group left {counted(alone, 'row')} no neighbour."
            if alone
            else ""
        )
        found.append(f"{counted(report['unanswered'], 'row')} got no answer.{cause}")
    found += _recall_problems(report)
    if far := sum(bool(file.get("far")) for file in report["files"]):
        found.append(f"The rows of {counted(far, 'file')} lie far from the training data.")
    if own := sum(bool(file.get("is_training")) for file in report["files"]):
        found.append(
            f"Each row of {counted(own, 'file')} is a training row, and has found itself, so the "
            "answers are better than new rows will get. `lknn inspect` leaves each row out."
        )
    if (rule := report.get("abstain")) and not rule["answered"]:
        found.append(
            f"No share of {counted(rule['rows'], 'held-out training row')} shows an accuracy of "
            f"{percent(rule['accuracy'])}, so no row was answered."
        )
    elif rule and _falls_short(report["labelled"], report.get("accuracy"), rule):
        found.append(
            f"The accuracy on the answered rows is under the {percent(rule['accuracy'])} that "
            "held-out training rows showed. These rows may be unlike those."
        )
    return found + report.get("score_problems", score_problems(report))


def _falls_short(labelled: int, accuracy: float | None, rule: Report) -> bool:
    """Say whether an accuracy is under that of `--abstain`, by more than sampling can explain."""
    wanted, held_out = rule["accuracy"], rule["rows"] * rule["answered"]
    variance = wanted * (1 - wanted) * (1 / max(labelled, 1) + 1 / held_out)
    return accuracy is not None and accuracy < wanted - 3 * variance**0.5


def latest_answer(report: Report) -> Report | None:
    """Return the latest run that has a recall, or None. A job's report counts as one run."""
    return next((run for run in reversed(report.get("runs", [report])) if run["recall"]), None)


def score_problems(report: Report) -> list[str]:
    """Return a sentence for each sign that the predictions for labelled rows are of no use."""
    if report["labelled"] < _JUDGED_ROWS:
        return []
    if report.get("r2") is not None and report["r2"] <= 0:
        return ["The predictions are no better than guessing the mean (R² is not above 0)."]
    if "classes" not in report:
        return []
    is_balanced = report.get("class_weight") == "balanced"
    found = _class_problems(report["accuracy"], report["classes"], is_balanced)
    judged = (
        file["accuracy"]
        for file in report["files"]
        if file["labelled"] >= _JUDGED_FILE_ROWS and "accuracy" in file
    )
    if poor := sum(2 * accuracy < report["accuracy"] for accuracy in judged):
        found.append(f"The accuracy of {counted(poor, 'file')} is under half that of the job.")
    return found


def _class_problems(accuracy: float, classes: Iterable[Report], is_balanced: bool) -> list[str]:
    """Judge a classifier. One with balanced classes gives up accuracy on purpose."""
    found, judged = [], [entry for entry in classes if entry["support"]]
    commonest = max(entry["support"] for entry in judged) / sum(e["support"] for e in judged)
    # Files are often split by class, and with one class no classifier can beat guessing it.
    if len(judged) > 1 and is_balanced:
        if sum(entry["recall"] for entry in judged) <= 1 + 1e-9:
            found.append("The balanced accuracy is no better than that of a guess.")
    elif len(judged) > 1 and accuracy <= commonest + 1e-9:
        found.append(
            f"The accuracy, {percent(accuracy)}, is no better than guessing the commonest class, "
            f"which gives {percent(commonest)}."
        )
    recalls = [entry["recall"] for entry in judged if entry["support"] >= _JUDGED_ROWS]
    if missed := [recall for recall in recalls if recall < _MISSED_RECALL]:
        which = "One class is" if len(missed) == 1 else f"{count(len(missed))} classes are"
        whose = "its" if len(missed) == 1 else "the worst one's"
        found.append(
            f"{which} all but missed: {percent(min(missed))} of {whose} rows are found."
            + " Try --class-weight balanced." * (not is_balanced)
        )
    return found


def _tuning_problems(report: Report) -> list[str]:
    score = report["best"]["score"]  # In a report from 0.1.0 this is the accuracy or the RMSE.
    if report.get("classes"):
        is_balanced = report["best"].get("class_weight") == "balanced"
        return _class_problems(report.get("accuracy", score), report["classes"], is_balanced)
    if report.get("baseline") and report.get("rmse", score) >= report["baseline"]:
        return ["The best RMSE is no better than that of guessing the mean."]
    return []


def _recall_problems(report: Report) -> list[str]:
    def falls_short(recall: Report | None) -> bool:
        return bool(recall and recall["sample"] and recall["high"] < (recall["target"] or 0))

    if (latest := latest_answer(report)) and falls_short(recall := latest["recall"]):
        target = percent(recall["target"])
        return [f"Recall is {percent(recall['measured'])}, below the target of {target}."]
    if short := sum(falls_short(file.get("recall")) for file in report["files"]):
        return [f"The recall of {counted(short, 'file')} is below the target."]
    return []


def _stale(report: Report) -> list[str]:
    """Warn of earlier results that could be mistaken for this job's.

    Those are the results of inputs that failed this time, or all of them if the whole job failed.
    """
    failed = {file["input"] for file in report["files"] if file["error"]}
    earlier = report.get("earlier_results", ())
    if stale := sum(bool(report.get("error")) or entry["input"] in failed for entry in earlier):
        return [
            f"{counted(stale, 'result')} in this folder came from an earlier run, not this one."
        ]
    return []
