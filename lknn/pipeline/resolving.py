"""A query job's options are checked against an index version, whose defaults fill the gaps."""

from dataclasses import dataclass, replace

from lknn.config import NeighborsOptions, PredictOptions, ReadOptions
from lknn.errors import InputError
from lknn.index.check import Request, require_possible
from lknn.index.planner import require_k
from lknn.limits import MAX_PROBA_CLASSES
from lknn.options import narrow
from lknn.outputs.base import Output
from lknn.outputs.neighbors import NeighborList
from lknn.outputs.predictions import Classification, Prediction, Probabilities, make_prediction
from lknn.search.filters import Filter
from lknn.stages.ingest.rows import Rules
from lknn.stages.query import ResultSpec
from lknn.store.layout import load_encoder
from lknn.store.manifest import Manifest

Options = PredictOptions | NeighborsOptions


@dataclass(frozen=True)
class ResolvedQuery:
    """This is all that a query job has been asked to do, with no option left open."""

    index: str
    manifest: Manifest
    options: Options
    request: Request  # what to search for
    result: ResultSpec  # what to make of the neighbours
    filter: Filter | None = None

    @property
    def prediction(self) -> Prediction | None:
        return next((o for o in self.result.outputs if isinstance(o, Prediction)), None)

    @property
    def job(self) -> str:
        return "predict" if self.prediction else "neighbors"

    @property
    def task(self) -> str:
        return self.manifest.task if self.prediction else "search"


def resolve(
    index: str, manifest: Manifest, options: Options, self_join: bool = False
) -> ResolvedQuery:
    """Fill in the options from the index's defaults, and refuse what the index cannot do."""
    request, far = _request(manifest, options), manifest.survey.far_distance
    require_possible(request, load_encoder(manifest.layout.encoder).metric)
    wanted = Filter.of(options, manifest.schema, index)
    if request.k and request.radius is None and not wanted:
        require_k(request.k, manifest.layout.rows, self_join)
    if request.radius is not None and far is not None and request.radius < far:
        far = None  # A query with no row in so small a radius may or may not be far.
    far = None if wanted else far  # It was measured among all the rows.
    marks_alone = bool(wanted) or (request.k is not None and request.radius is not None)
    with_status = marks_alone or reading_rules(manifest, options)[1] == "drop"
    result = ResultSpec(
        _outputs(index, manifest, options), manifest.schema, far, with_status, marks_alone
    )
    return ResolvedQuery(index, manifest, options, request, result, wanted)


def reading_rules(manifest: Manifest, options: Options) -> tuple[ReadOptions, str]:
    """Say how query files are read, and what a missing value does: as asked, or else as built."""
    given = {name: v for name, v in vars(narrow(options, ReadOptions)).items() if v is not None}
    return replace(manifest.defaults.reading, **given), options.missing or manifest.defaults.missing


def query_rules(
    manifest: Manifest, reading: ReadOptions, missing: str, wanted: Filter | None = None
) -> Rules:
    """Make the rules by which query files are ingested for this index."""
    layout, schema = manifest.layout, manifest.schema
    # A query needs only those of the carried columns that its filter compares.
    schema = replace(
        schema, carried=wanted.compared if wanted else (), left_out=schema.left_out + schema.carried
    )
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
    votes = isinstance(options, PredictOptions) and manifest.task == "classification"
    return Request(k, radius, engine, recall, options.threshold, votes, manifest.defaults.recall)


def _outputs(index: str, manifest: Manifest, options: Options) -> tuple[Output, ...]:
    schema = manifest.schema
    if isinstance(options, NeighborsOptions):
        return (NeighborList(schema.id and schema.id_type),)
    if manifest.task == "search":
        raise InputError(
            f"{index} was built with no --label or --target, so there is nothing to predict. "
            "Use `lknn neighbors`, or build it again with one."
        )
    weights = options.weights or manifest.defaults.weights
    load_encoder(manifest.layout.encoder).metric.require_weights(weights)
    prediction = make_prediction(schema, manifest.layout.vocabulary, weights)
    if not options.proba:
        return (prediction,)
    classes = len(prediction.classes) if isinstance(prediction, Classification) else 0
    if isinstance(prediction, Classification) and classes <= MAX_PROBA_CLASSES:
        return prediction, Probabilities(prediction)
    raise InputError(
        f"--proba needs a classifier of at most {MAX_PROBA_CLASSES:,} classes; {index} has "
        f"{classes:,}. Leave it out."
    )
