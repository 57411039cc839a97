"""Store the embeddings of a dataset's text."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from reelqa.cluster import ClusterOptions, Pool, WorkFunction
from reelqa.datasets import DatasetOptions, open_dataset
from reelqa.datasets.tokens import count_words
from reelqa.extract.contract import are_close
from reelqa.extract.estimate import get_free_bytes
from reelqa.extract.extractor_config import ExtractorConfig
from reelqa.extract.extractor_spec import ExtractorSpec
from reelqa.extract.options import TextOptions
from reelqa.extract.run import (
    ExtractionInputs,
    RunOptions,
    require_features_produced,
    store_features,
)
from reelqa.extract.summary import Estimate, ItemResult, Summary
from reelqa.extract.worker import TextJob, encode_text
from reelqa.store import Destination, Feature, FeatureWriter, open_store, renamed, text_key
from reelqa.streams.contexts import Contexts
from reelqa.streams.fingerprints import compute_fingerprints
from reelqa.streams.text_coverage import compute_text_set_keys, write_covered_keys
from reelqa.util.errors import ReelqaError
from reelqa.util.files import PathLike
from reelqa.util.object_storage import Location, ObjectPath, parse_location

_BATCH_CHARACTERS = 20_000
_BATCH_TEXTS = 256
_MIN_BATCHES_PER_WORKER = 4  # fewer take less time than a worker takes to start
_CHARACTERS_PER_TOKEN = 3.5
_DEFAULT_MAX_TOKENS = 300


@dataclass
class Corpus:
    """Every text that a model could be given."""

    passages: set[str] = field(default_factory=set)
    """Questions, choices, and the subtitles, transcript and concepts that go with a question."""
    phrases: set[str] = field(default_factory=set)
    """Questions, choices, and the open answers of the training split."""
    questions: set[str] = field(default_factory=set)
    """The phrases that occur only as questions."""
    word_style: str = "tvqa"
    text_set_hashes: set[str] = field(default_factory=set)
    """A hash of the passages of each split and stream, by which training checks coverage."""

    def add(self, options: DatasetOptions, features: Sequence[Feature], timestamps: bool) -> None:
        """Add a dataset's texts, from every split and fold. `features` are those of strings."""
        first = open_dataset(options)
        self.word_style = first.words
        contexts = Contexts(
            {f"strings-{feature.name}": feature for feature in features},  # never a stream's alias
            first.subtitles,
            timestamps=timestamps,
            span_in_rows=first.span_in_rows,
            tag_all_cues=bool(options.tag_all_cues),
        )
        for fold in range(first.folds):
            dataset = first if fold == options.fold else open_dataset(replace(options, fold=fold))
            for split in dataset.splits():
                questions = dataset.load(split)
                self.passages.update(contexts.iterate_texts(questions))
                self.text_set_hashes |= compute_text_set_keys(
                    contexts, compute_fingerprints(contexts, questions)
                )
                answers = {choice for question in questions for choice in question.choices}
                if split == "train":
                    answers |= {q.answer for q in questions if isinstance(q.answer, str)}
                self.questions |= {question.text for question in questions} - self.phrases
                self.questions -= answers
                self.phrases |= self.questions | answers

    def get_entries(self, reads: str) -> dict[str, str]:
        """The texts that an extractor reads, by their store key."""
        if reads == "words":
            return {word: word for word in count_words(self.passages, self.word_style)}
        texts = self.phrases if reads == "phrases" else self.passages
        return {text_key(text): text for text in texts}


def embed(
    dataset: str,
    annotations: PathLike,
    store: PathLike | ObjectPath,
    options: TextOptions | None = None,
    cluster: ClusterOptions | None = None,
    *,
    rename: Sequence[str] = (),
    replace_feature: Sequence[str] = (),
    drop_missing: bool = False,
    with_questions: bool = False,
    **dataset_options: Any,
) -> dict[str, Summary]:
    """Store the embeddings that the store lacks. Run it after the clips are extracted.

    `joint` holds only choices and answers, unless `with_questions` is true.
    Further keywords are those of `DatasetOptions`. The result has each feature's summary.
    """
    data = DatasetOptions(dataset=dataset, annotations=Path(annotations), **dataset_options)
    run_options = RunOptions(
        cluster=cluster or ClusterOptions(),
        replace_feature=replace_feature,
        drop_missing=drop_missing,
    )
    options = options or TextOptions()
    store = parse_location(store).absolute()
    corpus = read_corpus([data], store, options)
    specs = resolve_text_specs(options, store, rename=rename)
    require_features_produced(replace_feature, specs)
    return store_corpus(corpus, specs, store, run_options, with_questions=with_questions)


def read_corpus(
    datasets: Iterable[DatasetOptions], store: Location | None, options: TextOptions
) -> Corpus:
    strings = list(filter(_is_text_stream, _open_readable_features(store)))
    corpus = Corpus()
    if options.extra_data:
        extra = DatasetOptions(dataset="visual-genome", annotations=options.extra_data)
        corpus.add(extra, (), timestamps=False)
    for dataset in datasets:
        corpus.add(dataset, strings, timestamps=not options.no_timestamps)
    return corpus


def resolve_text_specs(
    options: TextOptions,
    store: Location,
    recipe_configs: Sequence[ExtractorConfig] = (),
    rename: Sequence[str] = (),
) -> list[ExtractorSpec]:
    """By default, `joint` comes from the model that made the store's frames."""
    features = _open_readable_features(store)
    joint_features = [f for f in features if f.layout.timed and _get_joint_space(f)]
    needs_joint = "joint" in options.text or not options.text
    if joint_features and needs_joint and not options.joint_weights:
        options = replace(options, joint_weights=_get_joint_weights(joint_features))
    specs = options.resolve(recipe_configs)
    outputs = [output for spec in specs for output in spec.outputs]
    # Every strings feature is embedded, under any name, so concepts=NAME has no effect.
    text_pairs = [pair for pair in rename if not pair.startswith(("concepts=", "transcript="))]
    names = renamed(dict.fromkeys(["bert", "joint", "glove", *outputs]), text_pairs)
    return [replace(spec, outputs={o: names[o] for o in spec.outputs}) for spec in specs]


def store_corpus(
    corpus: Corpus,
    specs: Sequence[ExtractorSpec],
    store: Location,
    options: RunOptions,
    *,
    with_questions: bool = False,
) -> dict[str, Summary]:
    summaries = {}
    for spec in specs:
        reads = spec.extractor_class.reads
        # Training reads `joint` only for answers, and questions far outnumber them.
        is_deferred = spec.network == "joint" and not with_questions
        texts = TextInputs(
            corpus.get_entries(reads), reads, corpus.questions if is_deferred else ()
        )
        summary = store_features(texts, [spec], store, options)
        summaries[" and ".join(spec.outputs.values())] = summary
        if reads == "passages" and corpus.text_set_hashes and summary.is_complete:
            for feature in spec.outputs.values():
                write_covered_keys(open_store(store)[feature], corpus.text_set_hashes)
    return summaries


@dataclass
class TextInputs(ExtractionInputs):
    entries: Mapping[str, str]
    """Each text, by its store key."""
    reads: str
    deferred: Collection[str]
    """The texts that are encoded only to complete the replacement of a feature that holds them."""
    items: Sequence[Mapping[str, str]] = ()
    _unversioned_features: Sequence[Feature] = ()

    def __post_init__(self) -> None:
        self.summary = Summary("words" if self.reads == "words" else "texts")

    def plan_items(self, writers: Mapping[str, FeatureWriter]) -> Iterable[str]:
        self.entries = self._select_entries(writers.values())
        pending = {
            name: text
            for name, text in self.entries.items()
            if any(name not in writer.entries for writer in writers.values())
        }
        self.summary.unchanged = len(self.entries) - len(pending)
        self.items = split_text_batches(pending, self.reads)
        stored = [Feature(writer.directory) for writer in writers.values() if writer.entries]
        self._unversioned_features = [f for f in stored if "version" not in f.record["provenance"]]
        return self.entries

    def _select_entries(self, writers: Iterable[FeatureWriter]) -> dict[str, str]:
        replaced = {name for writer in writers for name in writer.would_lose()}
        selected = {
            name: text
            for name, text in self.entries.items()
            if text not in self.deferred or name in replaced
        }
        # Without any entry the feature would not be created, and training would ask for it.
        return selected or dict(sorted(self.entries.items())[:1])

    def get_max_worker_count(self) -> int:
        return 0 if len(self.items) == 1 else math.ceil(len(self.items) / _MIN_BATCHES_PER_WORKER)

    def check_compatibility(self, pool: Pool, specs: Sequence[ExtractorSpec]) -> None:
        """reelqa 0.1 could load a tokenizer with no vocabulary, and store every word as unknown."""
        if self.reads != "passages":
            return
        for feature in self._unversioned_features:
            names = (name for name, text in self.entries.items() if text and name in feature)
            name = next(names, None)
            if name is None:
                continue
            text = self.entries[name]
            outputs = pool.run_on_all_workers(partial(encode_text, specs, text))[0]
            (rows,) = outputs.values()
            if not are_close(rows, feature.values(name)):
                raise ReelqaError(
                    f"{feature.directory} holds other rows for {text!r:.60} than its "
                    "model gives, as when its tokenizer had no vocabulary; make it again with "
                    f"--replace-feature {feature.name}"
                )

    def estimate_cost(
        self,
        pool: Pool,
        specs: Sequence[ExtractorSpec],
        row_bytes: Mapping[str, int],
        directory: Path | None,
    ) -> Estimate:
        texts = [text for batch in self.items for text in batch.values()]
        rows = len(texts)
        if self.reads == "passages":
            tokens = (2 + len(text) / _CHARACTERS_PER_TOKEN for text in texts)
            rows = round(sum(min(count, _DEFAULT_MAX_TOKENS) for count in tokens))
        nbytes = rows * sum(row_bytes.values())
        return Estimate(len(texts), rows, nbytes, get_free_bytes(directory), self.summary.unit)

    def create_job(
        self, specs: Sequence[ExtractorSpec], destinations: Mapping[str, Destination]
    ) -> WorkFunction:
        return TextJob(specs, destinations)

    def get_item_costs(self) -> Sequence[float]:
        return [sum(map(len, batch.values())) + len(batch) for batch in self.items]

    def record_result(self, index: int, result: ItemResult) -> None:
        batch = self.items[index]
        if result.failure and self.reads == "words":
            raise ReelqaError(str(result.failure))  # the file is at fault, and not each word
        if result.failure:
            first, *others = batch.values()
            self.summary.add_failure(f"{first!r:.80} and {len(others)} more", result.failure)
            return
        self.summary.stored += len(batch)
        if self.reads == "words":
            self.summary.notes.append(f"{len(batch) - result.rows:,} of them have no vector")


def split_text_batches(texts: Mapping[str, str], reads: str = "passages") -> list[dict[str, str]]:
    """Group texts of similar length, to minimize padding."""
    if texts and reads == "words":  # a lookup is one pass over a large file, for any word count
        return [dict(texts)]
    batches: list[dict[str, str]] = []
    free_characters = 0
    for name, text in sorted(texts.items(), key=lambda pair: (-len(pair[1]), pair[1])):
        if free_characters <= 0 or len(batches[-1]) == _BATCH_TEXTS:
            batches.append({})
            free_characters = _BATCH_CHARACTERS
        batches[-1][name] = text
        free_characters -= len(text) + 1
    return batches


def _open_readable_features(store: Location | None) -> list[Feature]:
    """The features whose settings can be read. One that cannot may be about to be replaced."""
    if store is None or not (store / "zarr.json").exists():
        return []
    opened = open_store(store)
    features = []
    for name in opened.features():
        with suppress(ReelqaError):
            features.append(opened[name])
    return features


def _is_text_stream(feature: Feature) -> bool:
    """Untimed strings that reelqa wrote, such as a zero-shot run's prompts, are no stream."""
    is_stream = feature.layout.timed or "imported" in feature.settings
    return is_stream and feature.layout.kind == "strings"


def _get_joint_space(feature: Feature) -> str | None:
    return feature.settings.get("options", {}).get("joint_space")


def _get_joint_weights(joint_features: Collection[Feature]) -> str:
    if len({_get_joint_space(feature) for feature in joint_features}) > 1:
        names = " and ".join(feature.name for feature in joint_features)
        raise ReelqaError(
            f"{names} come from different image-text models; choose one with --joint-weights, "
            "or leave it out with --text bert"
        )
    weights = next(iter(joint_features)).record["provenance"]["weights"]
    return weights["path"] if Path(weights["path"]).exists() else weights["source"]
