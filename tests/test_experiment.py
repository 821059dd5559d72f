import json

from lknn.config import ExperimentOptions
from lknn.experiment import grid
from lknn.experiment.runs import Run
from lknn.runtime.job import Hooks


def test_the_grid_is_the_papers():
    runs = grid.plan_runs(ExperimentOptions())
    assert {run.rows for run in runs} == {1000, 10_000}
    assert {run.width for run in runs} == {10, 15, 20, 25, 30}
    assert len(set(runs)) == 100


def test_a_small_grid_gives_the_table_the_plots_and_the_papers_trend(tmp_path, monkeypatch):
    runs = [Run(200, 10, repeat, 20_000, 200) for repeat in range(2)]
    monkeypatch.setattr(grid, "plan_runs", lambda options: runs)
    table = grid.run_experiment(str(tmp_path), ExperimentOptions(), Hooks())
    assert len(table.splitlines()) == 2 + 3
    for result in json.loads((tmp_path / "results.json").read_text()):
        assert result["accuracy"] == sorted(result["accuracy"], reverse=True)
        assert result["accuracy"][0] > 0.99
        assert result["candidates"][2] < result["candidates"][0] < 60
    assert [path.read_bytes()[1:4] for path in tmp_path.glob("*.png")] == [b"PNG"] * 3
