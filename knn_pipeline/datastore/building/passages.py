"""Stored rows cut into passages and encoded, so that they can vote on an input's passages."""

import logging
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from knn_pipeline.cutting import alone, part_read, split
from knn_pipeline.datastore.building.key_cache import LOG_ODDS, KeyCache
from knn_pipeline.datastore.building.models import EMBEDDER_VARIABLE, OWN_LAYERS
from knn_pipeline.datastore.building.passage_labels import inferred, label_passages, needs_prototypes
from knn_pipeline.datastore.building.projections import fit_whitening
from knn_pipeline.datastore.building.reasons import guessed_anew
from knn_pipeline.datastore.building.requests import candidates
from knn_pipeline.datastore.building.stock import stock_sentences, stock_vectors
from knn_pipeline.datastore.search.identity import RowIdentity, scrambled, text_hashes
from knn_pipeline.datastore.search.index import LinearMap
from knn_pipeline.datastore.storage.contents import DatastoreContents, LabelSet
from knn_pipeline.datastore.storage.manifest import BuildConfig, RequestedSettings
from knn_pipeline.datastore.storage.passages import LabelledPassages, Passages, layer_keys, sentence_keys
from knn_pipeline.datastore.storage.rows import TEXT, TEXT_PAIR, Rows
from knn_pipeline.errors import Advised, ModelError
from knn_pipeline.models.interface import Embeddings, Encoder, allowing_refusals
from knn_pipeline.models.sentence_encoder import DEFAULT_EMBEDDER, OTHER_LANGUAGES, SentenceEncoder, load_embedder
from knn_pipeline.scoring.vote import Ids, Vectors, earlier_equals, unit
from knn_pipeline.types import Representation, Span, TextInput

logger = logging.getLogger(__name__)

MOST_ROWS = 5_000
_ROWS_OF_EACH_LABEL = 10
_COMPONENTS = 128
_STOCK_FOR_TONE = 12
# A sentence encoder places a name nearer to its passages if it reads it in sentences.
_FRAMES = ("It was {}.", "I would say: {}.", "This is about {}.", "A review that mentions {}.")
# A denial that does not fit a name's grammar also changes its subject, as in "not crashes at all". Several even it out.
_ASSERTED = ("It was {}.", "There was {}.", "Always {}.", "Lots of {}.")
_DENIED = ("It was not {} at all.", "There was no {}.", "Never {}.", "No {}.")
# The model's own layers are preferred to the default encoder only if their held-out Brier score is lower by a tenth,
# on enough rows, since they are much worse at telling an unknown cause.
_CLEARLY_LOWER, _ROWS_TO_COMPARE = 0.9, 50

_OF_OLD_FORMATS: WeakKeyDictionary[LabelSet, LabelledPassages] = WeakKeyDictionary()


def passage_representations(request: RequestedSettings, encoder: Encoder) -> list[Representation]:
    """The first layer, which knows a passage's topic, the middle one, and the last two, which know its tone.

    A request that leaves nothing to tune gets its own representation alone, so that no row is encoded twice.
    """
    allowed = candidates(request, encoder)
    if not request.is_open:
        return allowed
    best = min(allowed, key=lambda one: (-one.layer, one.site != "ffn_input", one.pooling != "mean"))
    return [replace(best, layer=layer) for layer in sorted({1, best.layer // 2, best.layer - 1, best.layer} - {0})]


def for_passages(requests: Iterable[RequestedSettings], encoder: Encoder, *, tone: bool) -> set[Representation]:
    """What a build keeps of the rows that it encodes first, since a row that is one passage need not run again."""
    wanted = {name for request in requests for name in passage_representations(request, encoder)}
    return wanted | {LOG_ODDS} if tone and encoder.head.kind != "generation" else wanted


def chosen_embedder(info: BuildConfig, encoder: Encoder) -> SentenceEncoder | None:
    """The sentence encoder that a build or `tune` tries, if any."""
    choice = _choice(info)
    if choice in (None, OWN_LAYERS) and info.row_embedder is not None:
        return load_embedder(info.row_embedder, encoder.device)
    if choice == OWN_LAYERS:
        return None
    if named := info.embedder or choice:
        return load_embedder(named, encoder.device)
    if info.columns.text_pair is not None:  # A pair's reason lies between its texts, and only the model reads both.
        return None
    try:
        return load_embedder(DEFAULT_EMBEDDER, encoder.device)
    except ModelError as error:
        raise ModelError(
            Advised.of(error, "Passages are named by a sentence encoder, which cannot be loaded. ").cause,
            f"Download it, or name a folder with embedder= (--embedder). With embedder={OWN_LAYERS!r} the model's own "
            "layers serve, which tell unknown causes worse.",
        ) from error


def _choice(info: BuildConfig) -> str | None:
    return info.embedder_choice or os.environ.get(EMBEDDER_VARIABLE) or None


def with_passages(
    contents: DatastoreContents,
    cache: KeyCache,
    embedder: SentenceEncoder | None,
    before: DatastoreContents | None = None,
) -> DatastoreContents:
    """The datastore with passages for each label set, keyed by `embedder` or else by the model's own layers.

    A passage that the same sentence encoder has embedded for the datastore `before` is not embedded again.
    """
    info, of_names = contents.info, any(one.labels.defining is not None for one in contents.label_sets.values())
    if embedder is not None and not of_names and not embedder.can_read(contents.rows.inputs(contents.rows.spread(200))):
        logger.warning("%s cannot read these texts. %s", embedder.identity.id, OTHER_LANGUAGES)
        embedder = embedder if _choice(info) or info.row_embedder else None
    # One sentence may hold several reasons, unless people have given each of their rows just one.
    several = of_names or any(label_set.labels.ids.shape[1] > 1 for label_set in contents.label_sets.values())
    embedder_cache = None if embedder is None else cache.for_model(embedder)
    others, known_names = (None, {}) if embedder_cache is None or before is None else _recall(before, embedder_cache)
    for name, label_set in contents.label_sets.items():
        logger.info("Finding which passages hold the labels of %r", name)
        wanted = passage_representations(label_set.requested, cache.encoder)
        rows = _sample(label_set, label_set.labels.labelled, MOST_ROWS, cache.has(wanted), info.seed)
        cut = _CutRows.of(contents, label_set, rows, cache, at_commas=several)
        own = embedder is None or (
            not (_choice(info) or info.row_embedder or of_names) and len(rows) >= _ROWS_TO_COMPARE
        )
        vectors = cut.vectors(wanted if own else (), tone=embedder is not None)
        spaces = [] if embedder_cache is None else [cut.in_sentence_space(embedder_cache, vectors, others)]
        if embedder_cache is not None and (label_set.labels.defining is not None or needs_prototypes(label_set.labels)):
            names = _name_vectors(label_set, embedder_cache, known_names)
            spaces = [replace(one, usual_tone=_usual_tone(one, cache), names=names) for one in spaces]
        if own:
            whitening = {one: _whitening(vectors[one]) for one in wanted}
            spaces.append(Passages(whitening, cut.ids, cut.spans, layer_keys(whitening, vectors)))
        contents = min((_with(one, name, contents) for one in spaces), key=lambda one: _error(one.label_sets[name]))
    label_sets = contents.label_sets
    used = embedder if any(one.passages and not one.passages.encoded.whitening for one in label_sets.values()) else None
    if used is not None and info.row_embedder is None and info.embedder is None:
        logger.info(
            "Passages are compared by the sentence encoder %s, which the datastore then needs too. To keep to the "
            "model's own layers, pass embedder=%r (--embedder %s).",
            *(used.identity.id, OWN_LAYERS, OWN_LAYERS),
        )
    info = info.model_copy(update={"embedder": used and used.identity, "cut_at_commas": several})
    return DatastoreContents(info, contents.rows, label_sets)


def _recall(before: DatastoreContents, cache: KeyCache) -> tuple[Vectors | None, dict[str, Vectors]]:
    """Give the sentence encoder's cache an earlier datastore's vectors. Return those of stock sentences and names."""
    embedder, others, names = cache.encoder, None, dict[str, Vectors]()
    assert isinstance(embedder, SentenceEncoder)
    if before.info.embedder is None or embedder.difference(before.info.embedder):
        return others, names
    for stored in (one.passages for one in before.label_sets.values()):
        if stored is not None and not (old := stored.encoded).whitening:
            pairs = zip(before.rows.inputs(stored.rows), map(Span._make, old.spans.tolist()), strict=True)
            texts = text_hashes([TextInput(alone(one, [span], 0)[span.field] or "") for one, span in pairs])
            cache.remember(texts, embedder.representation, np.ascontiguousarray(old.parts(old.keys)[0]))
            others, names = old.others, names | dict(old.names)
    return others, names


def _error(label_set: LabelSet) -> float:
    passages = label_set.passages
    assert passages is not None
    brier = passages.presence and passages.presence.brier
    return (brier or 0.0) * (1.0 if passages.encoded.whitening else _CLEARLY_LOWER)


def stored_representations(label_sets: Iterable[LabelSet]) -> list[Representation]:
    """What the passages of new rows will need, besides the rows' own keys."""
    return sorted({name for one in label_sets if one.passages for name in one.passages.encoded.whitening})


def with_more_passages(contents: DatastoreContents, cache: KeyCache, new: Ids) -> DatastoreContents:
    """Encode the passages of the `new` rows, and infer all labels again. The label sets still hold the old ones."""
    info = contents.info
    for name, label_set in contents.label_sets.items():
        if label_set.passages is None:
            continue
        old, labelled = label_set.passages.encoded, np.intersect1d(new, label_set.labels.labelled)
        room = max(0, 2 * MOST_ROWS - len(np.unique(old.ids)))
        if len(rows := _sample(label_set, labelled, room, np.ones(len(contents.rows), bool), info.seed)):
            cut = _CutRows.of(contents, label_set, rows, cache, at_commas=info.cut_at_commas)
            vectors = cut.vectors(list(old.whitening), tone=not old.whitening)
            if old.whitening:
                keys = layer_keys(old.whitening, vectors)
            else:
                assert info.embedder is not None
                embedder = load_embedder(info.embedder, cache.encoder.device)
                keys = cut.in_sentence_space(embedder_cache := cache.for_model(embedder), vectors, old.others).keys
                if old.usual_tone is not None:
                    old = replace(old, names=_name_vectors(label_set, embedder_cache, old.names))
            ids, spans = np.concatenate([old.ids, cut.ids]), np.concatenate([old.spans, cut.spans])
            old = replace(old, ids=ids, spans=spans, keys=np.concatenate([old.keys, keys]))
        contents = _relabelled(old, name, contents)
    return contents


def with_passages_relabelled(contents: DatastoreContents, names: Collection[str]) -> DatastoreContents:
    """After an edit: drop the passages of rows that are gone, and infer the others' labels again, with no model."""
    for name in names:
        if stored := contents.label_sets[name].passages:
            contents = _relabelled(stored.encoded, name, contents)
    return contents


def with_names_changed(label_set: LabelSet, changes: Mapping[str, str]) -> LabelSet:
    """A renamed label keeps its old name's vector, since an edit runs no model and a new name changes no answer."""
    if label_set.passages is None:
        return label_set
    encoded = label_set.passages.encoded
    encoded = replace(encoded, names={changes.get(name, name): vector for name, vector in encoded.names.items()})
    return replace(label_set, passages=replace(label_set.passages, encoded=encoded))


def voters_of(contents: DatastoreContents, label_set: LabelSet) -> LabelledPassages:
    """The label set's passages, calibrated. Where it stores none, as in format 1, its whole rows stand for them."""
    stored = label_set.passages
    if stored is not None and stored.presence is not None:
        return stored
    if label_set not in _OF_OLD_FORMATS:
        passages = _whole_rows(contents, label_set) if stored is None else stored.encoded
        _OF_OLD_FORMATS[label_set] = _labelled(passages, label_set, contents)
    return _OF_OLD_FORMATS[label_set]


def _whole_rows(contents: DatastoreContents, label_set: LabelSet) -> Passages:
    everything = np.ones(len(contents.rows), bool)
    rows = _sample(label_set, label_set.labels.labelled, MOST_ROWS, everything, contents.info.seed)
    vectors = {name: keys.take(rows) for name, keys in label_set.index.parts.items()}
    whitening = {name: _whitening(one) for name, one in vectors.items()}
    spans = np.zeros((len(rows), 3), np.int64)
    return Passages(whitening, contents.rows.ids[rows], spans, layer_keys(whitening, vectors))


def _labelled(passages: Passages, label_set: LabelSet, contents: DatastoreContents) -> LabelledPassages:
    return label_passages(passages, contents.rows.positions(passages.ids), label_set, contents.info.seed)


def _with(passages: Passages | None, name: str, contents: DatastoreContents) -> DatastoreContents:
    """The datastore with these passages in one label set, from which its unconfirmed rows are guessed anew."""
    if passages is not None and contents.label_sets[name].labels.defining is not None:
        first = inferred(passages, contents.rows.positions(passages.ids), contents.label_sets[name])
        contents = guessed_anew(contents, name, first)
    label_set = contents.label_sets[name]
    label_set = replace(label_set, passages=None if passages is None else _labelled(passages, label_set, contents))
    return replace(contents, label_sets={**contents.label_sets, name: label_set})


def _relabelled(passages: Passages, name: str, contents: DatastoreContents) -> DatastoreContents:
    labels, rows = contents.label_sets[name].labels, contents.rows.positions(passages.ids)
    kept = (rows >= 0) & (labels.ids[rows, 0] >= 0)
    if np.count_nonzero(np.unique(labels.ids[rows[kept]]) >= 0) < len(labels.names):
        return _with(None, name, contents)  # Some label has no passage, so the caller encodes them anew.
    return _with(passages.select(kept), name, contents)


def _sample(label_set: LabelSet, rows: Ids, count: int, preferred: NDArray[np.bool_], seed: int) -> Ids:
    """`count` of `rows` at random, those that are `preferred` first, and enough more to show every label."""
    rows = rows[np.lexsort((scrambled(label_set.identity.groups[rows], seed), ~preferred[rows]))]
    places, slots = np.nonzero(label_set.labels.ids[rows] >= 0)
    ranks = earlier_equals(label_set.labels.ids[rows][places, slots])
    each = np.clip(2 * MOST_ROWS // len(label_set.labels.names), 2, _ROWS_OF_EACH_LABEL)
    defining = rows[:0] if label_set.labels.defining is None else rows[label_set.labels.defining[rows]]
    return np.union1d(rows[:count], np.concatenate([rows[places[ranks < each]], defining]))


def _whitening(vectors: Vectors) -> LinearMap:
    whole = fit_whitening(vectors)
    return replace(whole, matrix=np.ascontiguousarray(whole.matrix[:, :_COMPONENTS]))


@dataclass(frozen=True)
class _CutRows:
    """Some rows' passages: the id of each one's row, its span, and the input that has it alone."""

    cache: KeyCache
    ids: Ids
    spans: Ids
    inputs: list[TextInput]

    @classmethod
    def of(
        cls, contents: DatastoreContents, label_set: LabelSet, rows: Ids, cache: KeyCache, *, at_commas: bool
    ) -> "_CutRows":
        whole = contents.rows.inputs(rows)
        read = list(map(part_read, whole, cache.encoder.characters_read(whole)))
        defining = label_set.labels.defining  # A description is about one reason, whatever its commas.
        commas = [at_commas and (defining is None or not defining[row]) for row in rows]
        spans = [split(one, at_commas=cut) or [Span(0, 0, 0)] for one, cut in zip(read, commas, strict=True)]
        inputs = [alone(one, own, i) for one, own in zip(read, spans, strict=True) for i in range(len(own))]
        ids = contents.rows.ids[np.repeat(rows, list(map(len, spans)))]
        return cls(cache, ids, np.array([span for own in spans for span in own], np.int64), inputs)

    def vectors(self, wanted: Sequence[Representation], *, tone: bool) -> Embeddings:
        """The model's own. With `tone`, its log-odds too, if it has any."""
        tone = tone and self.cache.encoder.head.kind != "generation"
        return _vectors(self.cache, self.inputs, [*wanted, *([LOG_ODDS] if tone else [])])

    def in_sentence_space(self, cache: KeyCache, vectors: Embeddings, others: Vectors | None) -> Passages:
        embedder = cache.encoder
        assert isinstance(embedder, SentenceEncoder)
        texts = [TextInput(one[field] or "") for one, field in zip(self.inputs, self.spans[:, 0], strict=True)]
        embeddings = unit(_vectors(cache, texts, [embedder.representation])[embedder.representation])
        log_odds = vectors.get(LOG_ODDS, embeddings[:, :0])
        keys = sentence_keys(embeddings, log_odds)
        return Passages(
            {}, self.ids, self.spans, keys, log_odds.shape[1], stock_vectors(embedder) if others is None else others
        )


def _name_vectors(label_set: LabelSet, cache: KeyCache, known: Mapping[str, Vectors]) -> dict[str, Vectors]:
    embedder, found = cache.encoder, dict(known)
    assert isinstance(embedder, SentenceEncoder)
    if new := [name for name in label_set.labels.names if name not in known and name != label_set.null_label]:
        frames = np.array([_FRAMES, _ASSERTED, _DENIED])
        texts = [TextInput(frame.format(name.replace("_", " "))) for name in new for frame in frames.flat]
        vectors = unit(_vectors(cache, texts, [embedder.representation])[embedder.representation])
        said, asserted, denied = vectors.reshape(len(new), *frames.shape, -1).mean(axis=2).swapaxes(0, 1)
        found |= zip(new, np.stack([unit(said), denied - asserted], axis=1), strict=True)
    return found


def _usual_tone(passages: Passages, cache: KeyCache) -> Vectors:
    if not passages.tones:
        return np.empty(0, np.float32)
    log_odds = _vectors(cache, list(map(TextInput, stock_sentences()[:_STOCK_FOR_TONE])), [LOG_ODDS])[LOG_ODDS]
    return np.asarray(passages.parts(sentence_keys(log_odds[:, :0], log_odds))[1].mean(axis=0))


def _vectors(cache: KeyCache, inputs: list[TextInput], wanted: Sequence[Representation]) -> Embeddings:
    """A text that the cache has met before, as a row or in another label set, is not encoded again."""
    table = pa.table({TEXT: [one.text for one in inputs], TEXT_PAIR: [one.text_pair for one in inputs]})
    cache, everything = cache.for_rows(Rows.unanswered(table, RowIdentity.of(inputs))), np.arange(len(inputs))
    with allowing_refusals():
        cache.encode(everything, wanted, predict=False)
    return {one: cache.keys(one, everything).take(everything) for one in wanted}
