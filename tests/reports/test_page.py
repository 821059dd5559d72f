import copy
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lknn.reports import (
    axes,
    charts,
    charts_confusion,
    charts_regions,
    charts_scores,
    formatting,
    page,
)
from tests.reports import samples
from tests.reports.browser import open_in_chromium


def opened(report, folder, width=1200):
    path = folder / "report.html"
    path.write_text(page.render(report), encoding="utf-8")
    seen = open_in_chromium(path, width)
    assert seen.console_errors == []
    assert seen.requests == []
    assert seen.broken_images == 0
    assert not seen.scrolls_sideways
    return seen


def test_first_screen_gives_the_figures_and_the_problems(tmp_path):
    report = samples.troubled()
    seen = opened(report, tmp_path)
    for expected in (
        "12,000",
        f"{report['accuracy']:.1%}",
        "95% interval 94.0% to 96.0%",
        "8.42 s",
        "1 of 3 files failed",
        "3 rows got no answer",
        "below the target of 99.0%",
        "1 file lie far",
    ):
        assert expected in seen.first_screen
    assert "Nothing went wrong" not in seen.text
    assert f"queries/{samples.HOSTILE}" in seen.text
    assert f"not 4: {samples.HOSTILE}" in seen.text


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("200-classes", [samples.HOSTILE, "species 199", "All 200 classes"]),
        ("regressor", ["29,155", "Exact", "Predicted against true"]),
        ("tune-classifier", ["97.5%", "k = 7 (best)", "price in $ or $^", "体重 <kg>", "<script>"]),
    ],
)
def test_page_fits_a_phone_and_shows_text_as_text(kind, expected, tmp_path):
    seen = opened(samples.KINDS[kind](), tmp_path, width=375)
    assert "Nothing went wrong" in seen.first_screen
    assert [text for text in expected if text not in seen.text] == []


@pytest.mark.parametrize("kind", samples.KINDS)
def test_every_kind_is_self_contained_and_leaves_the_report_alone(kind):
    report = samples.KINDS[kind]()
    before = copy.deepcopy(report)
    html = page.render(report)
    assert report == before
    assert "<script" not in html
    assert "None" not in re.sub(r'"data:[^"]*"', "", html)
    assert all(url.startswith(("data:", "#")) for url in re.findall(r'(?:src|href)="(.*?)"', html))


def test_a_huge_job_gives_a_small_page_with_its_problems():
    report = samples.classifier(100_000)
    report["files"] = [samples.file_entry(f"{number}.csv") for number in range(10_000)]
    report["files"][-1] |= {"error": "truncated" * 10_000}
    report["files"][-2] |= {"far": True}
    report["classes"][-1] |= {"label": "the worst", "f1": 0.0, "support": 50}
    html = page.render(report)
    assert len(html) < 600_000
    assert html.index("/9999.csv") < html.index("/9998.csv") < html.index("/0.csv")
    for expected in ("the worst", "9,800 more in report.json", "99,750 more in report.json"):
        assert expected in html


def test_a_job_in_which_every_file_failed():
    report = samples.classifier(labelled=False) | {"rows": 0, "seconds": 0.0, "classes": []}
    report |= {"scanned_per_query": None, "stages": {"read": 0.0}}
    report["recall"]["sample"] = 0
    report["files"] = [samples.file_entry("caf\udce9.csv", error="empty", far_share=None)]
    html = page.render(report).encode()
    assert b"1 of 1 file failed" in html
    assert b"no query was audited" in html


@pytest.mark.filterwarnings("error")
def test_charts_of_degenerate_data():
    charts.recall_curve({"threshold": [0.0, 0.1], "recall": [1.0, 1.0]}, 0.0, None)
    charts.work_curve({"threshold": [0.5], "scanned": [0.0]}, None, 1.0)
    charts.predicted_against_true([(2.0, 2.0)])
    charts.histogram([1e18, 1e18], "Predicted")
    charts.confidence_histogram([0] * 20)
    only = {"k": 1, "weights": "uniform", "metric": "cosine", "score": 1.0, "spread": None}
    charts_scores.score_against_k(charts_scores.score_lines([only]), only, "accuracy")
    regions = {"classes": None, "extent": [0, 1, 0, 1], "maps": [{"k": 1, "values": [[3.0]]}]}
    regions["points"] = {"x": [0.5], "y": [0.5], "value": [3.0]}
    charts_regions.decision_regions(regions, regions["maps"][0])


def test_an_excerpt_of_the_confusion_starts_with_the_worst_pair():
    entries = [[position, position, 10] for position in range(200)] + [[3, 4, 2], [150, 7, 9]]
    table = charts_confusion.confusion_table(entries, 200)
    assert table.classes[:4] == [150, 7, 3, 4]
    assert len(table.classes) == charts_confusion.EXCERPT_CLASSES
    assert table.pairs == [[150, 7, 9], [3, 4, 2]]
    assert table.support[150] == 19


def test_recall_is_a_problem_only_when_its_whole_interval_misses_the_target():
    report = samples.neighbors()
    report["recall"] |= {"measured": 0.988, "high": 0.991}
    assert page.problems(report) == []
    report["recall"] |= {"high": 0.989}
    assert page.problems(report) == ["Recall is 98.8%, below the target of 99.0%."]
    report["recall"] |= {"target": None}
    assert page.problems(report) == []


def test_a_share_is_never_rounded_to_all_or_nothing():
    shown = [formatting.percent(share) for share in (0, 1e-6, 0.0004, 0.5, 0.9996, 0.999999, 1)]
    assert shown == ["0%", "<0.01%", "0.04%", "50.0%", "99.96%", ">99.99%", "100%"]
    assert [formatting.percent(share, 2) for share in (0.98, 0.99999)] == ["98.00%", ">99.99%"]
    assert [formatting.up_to_one(r2) for r2 in (0.999998, 1, -7e29)] == [
        ">0.9999",
        "1.0000",
        "-7e+29",
    ]


def test_printing_shows_the_whole_matrix_and_the_folded_rows(tmp_path):
    report = samples.classifier(26)
    for number, scores in enumerate(report["classes"]):
        scores["label"] = chr(ord("A") + number)
    seen = opened(report, tmp_path, width=718)  # A4 within its margins
    assert seen.cut_off_in_print == 0
    table = seen.printed[: seen.printed.index("Confusion")]
    assert len(re.findall(r"^[A-Z]\t", table, re.MULTILINE)) == 26


def test_long_labels_stay_apart_in_the_matrix():
    report = samples.classifier(2)
    for scores, about in zip(report["classes"], ("billing", "delivery"), strict=True):
        scores["label"] = f"Customer complaint about {about} - resolved by an agent"
    assert len(set(re.findall(r'scope="row" title.*?<bdi>(.*?)<', page.render(report)))) == 2


@pytest.mark.parametrize(
    ("low", "high", "labels"),
    [
        (44_000, 62_000, ["45000", "50000", "55000", "60000"]),
        (51.494, 51.506, ["51.495", "51.5", "51.505"]),
        (-0.35, 0.35, ["-0.2", "0", "0.2"]),
        (0.9e12, 2.1e12, ["1e+12", "1.5e+12", "2e+12"]),
    ],
)
def test_a_maps_ticks_are_its_true_values(low, high, labels):
    assert axes.number_ticks(low, high, 4) == (list(map(float, labels)), labels)


def test_a_narrow_range_of_large_values_fills_the_histogram():
    assert len(charts.bin_edges(1.7e9 + np.random.default_rng(0).uniform(0, 300, 2000))) == 32


@pytest.mark.parametrize("steps", [1, 5, 26, 45, 1000])
def test_evenly_spread_steps_give_a_flat_histogram(steps):
    values = [0.2 * step - 2.4 + noise for step in range(steps) for noise in (0, 1e-15)]
    counts = np.histogram(values, charts.bin_edges(values))[0]
    assert counts.sum() == len(values)
    assert len(counts) <= 31
    assert (counts[:-1] == counts[0]).all()


def test_threads_render_side_by_side():
    with ThreadPoolExecutor(3) as pool:
        pages = list(pool.map(page.render, [samples.neighbors()] * 3))
    assert len({len(html) for html in pages}) == 1
