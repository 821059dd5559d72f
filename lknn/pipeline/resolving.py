"""A query job's options are checked against an index version, whose defaults fill the gaps."""

from dataclasses import dataclass, replace

from lknn.config import InspectOptions, NeighborsOptions, PredictOptions, ReadOptions
from lknn.errors import InputError
from lknn.index.check import Request, require_possible
from lknn.index.planner import require_k
from lknn.options import narrow
from lknn.outputs.predictions import Prediction
from lknn.pipeline.results import choose_outputs
from lknn.search.filters import Filter
from lknn.stages.held_out import apart_from_group
from lknn.stages.ingest.rows import Rules
from lknn.stages.query import ResultSpec
from lknn.store.layout import load_encoder
from lknn.store.manifest import Manifest

Options = PredictOptions | NeighborsOptions | InspectOptions
_JOBS = {PredictOptions: "predict", NeighborsOptions: "neighbors", InspectOptions: "inspect"}


@dataclass(frozen=True)
class ResolvedQuery:
    """This is all that a query job has been asked to do, with no option left open."""

    index: str
    manifest: Manifest
    options: Options
    k: int | None  # as it was asked for, though the outputs may need more neighbours
    request: Request  # what to search for
    result: ResultSpec  # what to make of the neighbours
    filter: Filter | None = None

    @property
    def prediction(self) -> Prediction | None:
        return next((o for o in self.result.outputs if isinstance(o, Prediction)), None)

    @property
    def class_weight(self) -> str:
        given = None if isinstance(self.options, NeighborsOptions) else self.options.class_weight
        return given or self.manifest.defaults.class_weight

    @property
    def job(self) -> str:
        return _JOBS[type(self.options)]

    @property
    def task(self) -> str:
        return self.manifest.task if self.prediction else "search"

    def voting_by(self, prediction: Prediction) -> "ResolvedQuery":
        """Return the same job with a prediction that its stages have completed."""
        outputs = choose_outputs(
            self.index, self.manifest, self.options, self.k, self.result.far_distance, prediction
        )
        return replace(self, result=replace(self.result, outputs=outputs))


def resolve(
    index: str, manifest: Manifest, options: Options, self_join: bool = False
) -> ResolvedQuery:
    """Fill in the options from the index's defaults, and refuse what the index cannot do."""
    request, far = _request(manifest, options), manifest.survey.far_distance
    require_possible(request, load_encoder(manifest.layout.encoder).metric)
    k, wanted = request.k, Filter.of(options, manifest.schema, index)
    if isinstance(options, InspectOptions):
        wanted, far = apart_from_group(manifest.schema, wanted), None
    if self_join and getattr(options, "keep", None):
        raise InputError("--keep copies columns of query files, and none were given. Use --show.")
    if k and request.radius is None and not wanted:
        require_k(k, manifest.layout.rows, self_join)
    if request.radius is not None and far is not None and request.radius < far:
        far = None  # A query with no row in so small a radius may or may not be far.
    far = None if wanted else far  # It was measured among all the rows.
    outputs = choose_outputs(index, manifest, options, k, far)
    if k:
        depth = min(max(output.depth for output in outputs), manifest.layout.rows - self_join)
        request = replace(request, k=max(k, depth))
    marks_alone = bool(wanted) or (k is not None and request.radius is not None)
    may_withhold = bool(getattr(options, "abstain", None))
    may_drop = reading_rules(manifest, options)[1] == "drop"
    result = ResultSpec(
        outputs, manifest.schema, far, marks_alone or may_withhold or may_drop, marks_alone
    )
    return ResolvedQuery(index, manifest, options, k, request, result, wanted)


def reading_rules(manifest: Manifest, options: Options) -> tuple[ReadOptions, str]:
    """Say how query files are read, and what a missing value does: as asked, or else as built."""
    if isinstance(options, InspectOptions):
        return manifest.defaults.reading, manifest.defaults.missing
    given = {name: v for name, v in vars(narrow(options, ReadOptions)).items() if v is not None}
    return replace(manifest.defaults.reading, **given), options.missing or manifest.defaults.missing


def query_rules(
    manifest: Manifest, reading: ReadOptions, missing: str, wanted: Filter | None = None
) -> Rules:
    """Make the rules by which query files are ingested for this index."""
    layout, schema = manifest.layout, manifest.schema
    # A query needs only those of the carried columns that its filter compares.
    carried, left_out = wanted.compared if wanted else (), schema.left_out + schema.carried
    schema = replace(schema, carried=carried, left_out=left_out, row_weight=None, group=None)
    return Rules(schema, reading, missing, layout.vocabulary, layout.encoder)


def _request(manifest: Manifest, options: Options) -> Request:
    defaults = manifest.defaults
    radius = options.radius if isinstance(options, NeighborsOptions) else None
    engine = options.engine or defaults.engine
    k = options.k or (defaults.k if radius is None else None)
    if options.engine is None and k is None:
        engine = "auto" if engine == "learned" else engine
    elif options.engine in (None, "auto") and options.threshold is not None:
        engine = "learned"
    recall = None if options.threshold is not None else options.recall or defaults.recall
    if options.engine is None and engine == "learned" and recall == 1:
        engine = "auto"
    votes = not isinstance(options, NeighborsOptions) and manifest.task == "classification"
    return Request(k, radius, engine, recall, options.threshold, votes, manifest.defaults.recall)
