"""Some votes need more than options: weights for the classes, or a rule for abstaining."""

from dataclasses import replace

from lknn.index.check import check
from lknn.outputs.abstention import Abstention
from lknn.outputs.predictions import Classification
from lknn.pipeline.resolving import ResolvedQuery
from lknn.runtime.job import Job
from lknn.search.cluster import JobSearcher
from lknn.stages.class_weights import balance_classes
from lknn.stages.held_out import apart_from_group, draw_held_out
from lknn.stages.select import select
from lknn.stages.validate import collect_ballots, fit_abstention

# The rule is fitted on enough rows that about this many of them may be wrong, within these limits.
_WRONG_ROWS, _FEWEST_ROWS, _MOST_ROWS = 500, 10_000, 200_000
_MOST_COPIES = 32  # of a held-out row, beyond which its neighbours are still found


def prepare_vote(job: Job, asked: ResolvedQuery) -> ResolvedQuery:
    """Run any stages that a classifier needs before it can vote, and return the completed job."""
    if not isinstance(voter := asked.prediction, Classification):
        return asked
    if asked.class_weight == "balanced":
        balance = job.stage("weights", balance_classes, job, asked.manifest.layout)
        voter = replace(voter, class_weights=balance.weights)
    if voter.abstention:
        rule = job.stage("abstain", _fit_rule, job, asked, voter, voter.abstention.accuracy)
        voter = replace(voter, abstention=rule)
        asked = replace(asked, result=replace(asked.result, far_distance=rule.far_distance))
    return asked.voting_by(voter)


def _fit_rule(job: Job, asked: ResolvedQuery, voter: Classification, accuracy: float) -> Abstention:
    """Search for some of the index's own rows just as the job will for its queries."""
    manifest, layout = asked.manifest, asked.manifest.layout
    wanted = apart_from_group(manifest.schema, asked.filter)
    count = int(min(max(_WRONG_ROWS / (1 - accuracy), _FEWEST_ROWS), _MOST_ROWS))
    queries, ballots = draw_held_out(job, layout, wanted, count), []
    searcher = select(job, layout, wanted) if wanted else JobSearcher(job, layout)
    if len(queries) and layout.rows > 1:
        depth = min((asked.request.k or 1) + _MOST_COPIES, layout.rows - 1)
        request = replace(asked.request, k=depth)
        known = manifest.survey.costs, manifest.load_calibration()
        plan = check(searcher, *known, queries, len(queries), request)
        ballots = collect_ballots(searcher, queries, plan, voter)
    # New rows come from new groups, which lie farther off than the survey's rows did.
    far = None if wanted else asked.result.far_distance
    return fit_abstention(job, voter, ballots, far, not searcher.encoder.metric.is_signed)
