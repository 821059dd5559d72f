"""The experiment is a grid of runs, which is spread over the workers and can be resumed."""

import itertools
from dataclasses import asdict

from lknn import paths
from lknn.config import ExperimentOptions
from lknn.experiment.figures import average, draw_plots, markdown_table
from lknn.experiment.runs import Measured, Run, measure, train_models
from lknn.runtime.job import Hooks, Job, start_job
from lknn.store.outputs import writing_output
from lknn.tasks import Task

_SIZES, _WIDTHS, _REPEATS = (1000, 10_000), (10, 15, 20, 25, 30), 10
_QUICK_SIZES, _QUICK_WIDTHS = (1000,), (10, 20, 30)
_QUERIES_PER_ROW, _FEWEST_QUERIES = 40, 100_000
_STEPS = 2000
_FILES = ("results.json", "results.md", "accuracy.png", "time.png", "against-kd-tree.png")


def plan_runs(options: ExperimentOptions) -> list[Run]:
    """List the runs of the grid, with the most rows first."""
    sizes, widths = (_QUICK_SIZES, _QUICK_WIDTHS) if options.quick else (_SIZES, _WIDTHS)
    repeats = range(options.repeats or (1 if options.quick else _REPEATS))
    return [
        Run(rows, width, repeat, max(_QUERIES_PER_ROW * rows, _FEWEST_QUERIES), _STEPS)
        for rows, width, repeat in itertools.product(sizes[::-1], widths, repeats)
    ]


def run_experiment(out: str, options: ExperimentOptions, hooks: Hooks) -> str:
    """Write the results and plots into `out`, and return the table as Markdown."""
    root, runs = paths.absolute(out), plan_runs(options)
    locations = [f"{root}/{name}" for name in _FILES]
    with writing_output(root) as folder:
        folder.check(locations)
        with start_job(options, folder.workspace, [], hooks) as job:
            models = job.stage("train", job.run, [Task(train_models, run) for run in runs])
            measured = job.stage("measure", _measure_in_turn, job, runs, models)
        results = list(zip(runs, measured, strict=True))
        means = average(results)
        table = markdown_table(means)
        folder.claim(locations)
        paths.write_json(locations[0], [asdict(run) | asdict(m) for run, m in results], indent=1)
        contents = [table.encode(), *draw_plots(means)]
        for location, content in zip(locations[1:], contents, strict=True):
            with paths.write_whole(location) as stream:
                stream.write(content)
    return table


def _measure_in_turn(job: Job, runs: list[Run], models: list[str]) -> list[Measured]:
    """Measure one run at a time, so that no run disturbs another's timing."""
    return [job.run([Task(measure, *pair)])[0] for pair in zip(runs, models, strict=True)]
