"""A job's options decide which outputs its results have."""

from dataclasses import replace

from lknn.config import InspectOptions, NeighborsOptions, PredictOptions
from lknn.errors import InputError
from lknn.io.errors import shown
from lknn.io.readers.names import Names
from lknn.limits import MAX_PROBA_CLASSES
from lknn.outputs.abstention import Abstention
from lknn.outputs.base import Output
from lknn.outputs.inputs import KeptColumns
from lknn.outputs.inspection import Duplicates, LabelScores, OutlierScores, OwnAnswer
from lknn.outputs.neighbors import Explanation, NeighborList
from lknn.outputs.predictions import Classification, Prediction, Probabilities, make_prediction
from lknn.outputs.stored import StoredColumn
from lknn.store.layout import load_encoder
from lknn.store.manifest import Manifest


def choose_outputs(
    index: str,
    manifest: Manifest,
    options: PredictOptions | NeighborsOptions | InspectOptions,
    k: int | None,
    far_distance: float | None,
    prediction: Prediction | None = None,
) -> tuple[Output, ...]:
    """List a job's outputs. The first decides the lines of its results, and their scores.

    Without a `prediction`, one is made that still lacks what only a running job can find.
    """
    stored = StoredColumn.all_of(manifest.schema, manifest.layout.vocabulary)
    stored.sort(key=lambda column: column.array != "ids")
    if isinstance(options, NeighborsOptions):
        return NeighborList(_shown(index, stored, options.show)), *[KeptColumns()] * bool(
            options.keep
        )
    assert k is not None
    if manifest.task != "search":
        prediction = prediction or _prediction(index, manifest, options, k)
    if isinstance(options, InspectOptions):
        if load_encoder(manifest.layout.encoder).metric.is_signed:
            raise InputError(
                f"{index} compares inner products, under which a row is not nearest to its own "
                "copies. To inspect these rows, build an index with --metric cosine."
            )
        return _inspection(prediction, k, options.radius)
    if prediction is None:
        raise InputError(
            f"{index} was built with no --label or --target, so there is nothing to predict. "
            "Use `lknn neighbors`, or build it again with one."
        )
    outputs: list[Output] = [prediction]
    if options.proba:
        classes = len(prediction.classes) if isinstance(prediction, Classification) else 0
        if not isinstance(prediction, Classification) or classes > MAX_PROBA_CLASSES:
            raise InputError(
                f"--proba needs a classifier of at most {MAX_PROBA_CLASSES:,} classes; {index} has "
                f"{classes:,}. Leave it out."
            )
        outputs.append(Probabilities(prediction))
    if options.explain:
        outputs.append(Explanation(tuple(stored), options.explain, far_distance))
    return *outputs, *[KeptColumns()] * bool(options.keep)


def _shown(
    index: str, stored: list[StoredColumn], show: tuple[str, ...]
) -> tuple[StoredColumn, ...]:
    """Return the id, if there is one, and the columns that `--show` names."""
    names, chosen = [column.name for column in stored], [c for c in stored if c.array == "ids"]
    for name in show:
        if (at := Names(index, names).find(name)) is None:
            raise InputError(
                f"--show: {index} stores no column {shown(name)}. It has "
                f"{', '.join(map(shown, names)) or 'none'}.\nBuild it with that column in --carry."
            )
        chosen.append(stored[at])
    return tuple(dict.fromkeys(chosen))


def _prediction(
    index: str, manifest: Manifest, options: PredictOptions | InspectOptions, k: int
) -> Prediction:
    weights = options.weights or manifest.defaults.weights
    load_encoder(manifest.layout.encoder).metric.require_weights(weights)
    prediction = make_prediction(manifest.schema, manifest.layout.vocabulary, k, weights)
    accuracy = options.abstain if isinstance(options, PredictOptions) else None
    if isinstance(prediction, Classification):
        return replace(prediction, abstention=Abstention(accuracy) if accuracy else None)
    if accuracy or options.class_weight == "balanced":
        option = "--abstain" if accuracy else "--class-weight"
        raise InputError(f"{option} needs a classifier, and {index} predicts a number.")
    return prediction


def _inspection(prediction: Prediction | None, k: int, radius: float) -> tuple[Output, ...]:
    answers = prediction.answers if prediction else None
    of_any_index = OutlierScores(k, answers), Duplicates(radius, bool(answers))
    if not (prediction and answers):
        return of_any_index
    return prediction, OwnAnswer(answers), LabelScores(prediction), *of_any_index
