"""Open and validate what a trained run reads, so that bad input fails before the first step."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from reelqa.datasets import Question, open_dataset
from reelqa.datasets.clip_names import find_stored_name, resolve_clips
from reelqa.datasets.tokens import RESERVED, Vocabulary, count_words, select_most_frequent
from reelqa.inference.base import require_spans_inside
from reelqa.models import MODELS, Model
from reelqa.runs.record import Fingerprint
from reelqa.runs.train_options import TrainOptions
from reelqa.store import Feature, open_store, renamed, text_key
from reelqa.streams.contexts import Contexts
from reelqa.streams.examples import SPAN_OUTSIDE, Examples
from reelqa.streams.fingerprints import compute_fingerprints
from reelqa.streams.kinds import (
    STANDARD_STREAM_NAMES,
    SUBTITLES,
    Stream,
    infer_stream,
    require_stream,
)
from reelqa.streams.rows import RowSelection
from reelqa.streams.text_coverage import compute_text_set_keys, read_covered_keys
from reelqa.streams.texts import TextEncoder
from reelqa.tasks import Task, open_task
from reelqa.util.errors import ReelqaError, describe_differences, format_truncated_list
from reelqa.util.process_resources import disable_gc

LEARNED, GLOVE, BERT, JOINT = "learned", "glove", "bert", "joint"


@dataclass(frozen=True)
class Lexicon:
    """Built from the training questions alone."""

    words: Sequence[str]
    answers: Sequence[str]


@dataclass(frozen=True)
class LoadedSplit:
    split: str
    questions: list[Question]
    skipped: int


class Sources:
    """A run's dataset, and its stored features under the names that the run uses."""

    def __init__(self, options: TrainOptions) -> None:
        self.options = options
        self.dataset = open_dataset(options)
        self.store = open_store(options.store) if options.store else None
        names = [*STANDARD_STREAM_NAMES, GLOVE, BERT, JOINT, *options.streams, options.text or BERT]
        self._stored_names = renamed(dict.fromkeys(names), options.rename)

    def has_feature(self, name: str) -> bool:
        return self.store is not None and self._stored_names.get(name, name) in self.store

    def get_feature(self, name: str) -> Feature:
        if self.store is None:
            raise ReelqaError(f"{name} must come from a store; give --store, or use --blind")
        return self.store[self._stored_names.get(name, name)]

    def get_text_feature(self, name: str, options: TrainOptions) -> Feature:
        if self.store is None:
            raise ReelqaError(f"{name} must come from a store; give --store, or use --text learned")
        if name in (GLOVE, BERT, JOINT) and not self.has_feature(name):
            command = self.format_embed_command(name, options)
            raise ReelqaError(f"{self.store.path} holds no {name}; run: {command}")
        feature = self.get_feature(name)
        if feature.layout.timed or feature.layout.kind != "dense":
            raise ReelqaError(f"{feature.directory} is not a text feature: it has {feature.layout}")
        return feature

    def get_stream(self, name: str) -> Stream:
        if name != SUBTITLES:
            return require_stream(self.get_feature(name))
        if not self.dataset.subtitles.source_path:
            raise ReelqaError(
                f"{self.dataset.folder} holds no subtitles; leave them out of --streams"
            )
        return Stream("cues")

    def find_streams(self) -> dict[str, Stream]:
        streams = {SUBTITLES: Stream("cues")} if self.dataset.subtitles.source_path else {}
        run_names = {stored: name for name, stored in self._stored_names.items()}
        for stored in self.store.features() if self.store else []:
            name = run_names.get(stored, stored)
            if name == SUBTITLES or self._stored_names.get(name, name) != stored:
                continue  # the name is bound to something else
            if name in (GLOVE, BERT, JOINT):
                continue
            feature = self.get_feature(name)
            stream = infer_stream(feature)
            # Other features without times are embeddings of texts.
            is_imported = "imported" in feature.settings
            if stream and (feature.layout.timed or name in STANDARD_STREAM_NAMES or is_imported):
                streams[name] = stream
        return streams

    def count_covered_clips(self, name: str, questions: Iterable[Question]) -> int:
        """How many of `questions` are about a clip that the stream has.

        A feature without a single row for them, such as the transcript of silent clips, has none.
        """
        source = self.dataset.subtitles if name == SUBTITLES else self.get_feature(name)
        stored_names = (find_stored_name(question, source) for question in questions)
        clips = [clip for clip in stored_names if clip is not None]
        if isinstance(source, Feature) and not any(map(source.get_row_count, clips)):
            return 0
        return len(clips)

    def get_joint_space(self, name: str) -> str | None:
        """The image-text model in whose space a feature's vectors lie, if any."""
        if name == SUBTITLES or not self.has_feature(name):
            return None
        record = self.get_feature(name).record
        return record["provenance"].get("joint_space") or record["settings"].get("joint_space")

    @cached_property
    def clip_questions(self) -> list[Question]:
        """One question per clip, over all splits. An unreadable split fails only when used."""
        question_by_clip: dict[str, Question] = {}
        for split in self.dataset.splits():
            with suppress(ReelqaError):
                question_by_clip |= {
                    question.clip: question for question in self.dataset.load(split)
                }
        return list(question_by_clip.values())

    def format_embed_command(self, name: str, options: TrainOptions) -> str:
        """The command that would store the text feature `name` for a run with `options`."""
        arguments = ["reelqa", "embed", "--dataset", options.dataset]
        arguments += ["--annotations", str(options.annotations), "--store", str(options.store)]
        arguments += ["--text", name]
        if name == JOINT == options.text:
            arguments.append("--with-questions")
        if self.has_feature(name) and name != JOINT:
            weights = self.get_feature(name).record["provenance"].get("weights")
            arguments += [f"--{name}-weights", weights["source"]] if weights else []
        if options.no_timestamps:
            arguments.append("--no-timestamps")
        if options.tag_all_cues:
            arguments += ["--tag-all-cues", "True"]
        if options.verbatim_cells:
            arguments += ["--verbatim-cells", "True"]
        if options.extra_data:
            arguments += ["--extra-data", str(options.extra_data)]
        if options.encoding != TrainOptions.encoding:
            arguments += ["--encoding", options.encoding]
        renames = [pair for pair in options.rename if pair.startswith(f"{name}=")]
        list_flags = {
            "--columns": options.columns,
            "--dataset-options": options.dataset_options,
            "--rename": renames,
        }
        for flag, values in list_flags.items():
            arguments += [flag, *values] if values else []
        return shlex.join(arguments)


def create_row_selection(options: TrainOptions, model: type[Model], task: Task) -> RowSelection:
    assert options.max_rows and options.thinning and options.max_regions
    return RowSelection(
        max_rows=options.max_rows,
        max_regions=options.max_regions,
        thinning=options.thinning,
        unit_rows=bool(options.unit_rows),
        aligned=model.aligned_streams,
        stills_only=model.stills_only,
        as_proposals=task.selects_region,
    )


def create_text_encoder(
    options: TrainOptions, model: type[Model], vocabulary: Vocabulary | None, tokens: Feature | None
) -> TextEncoder:
    assert options.max_tokens
    with_spellings = model.needs_spellings(options.model_spec.options)
    return TextEncoder(
        vocabulary, tokens, options.max_tokens, model.keeps_last_tokens, with_spellings
    )


class Inputs:
    """The streams and texts of a run whose options are all resolved."""

    def __init__(
        self,
        options: TrainOptions,
        sources: Sources | None = None,
        model: type[Model] | None = None,
    ) -> None:
        self.options = options
        self.sources = sources = sources or Sources(options)
        self.dataset = sources.dataset
        self.model = model or MODELS[options.model]
        visible_streams = () if options.blind else options.streams
        self.streams = {name: self._get_stream(name) for name in visible_streams}
        self.contexts = Contexts(
            {name: sources.get_feature(name) for name in visible_streams if name != SUBTITLES},
            self.dataset.subtitles if SUBTITLES in visible_streams else None,
            timestamps=not options.no_timestamps,
            span_in_rows=self.dataset.span_in_rows,
            tag_all_cues=bool(options.tag_all_cues),
        )
        self.features = dict(self.contexts.features)
        """The features that batches read. GloVe's vectors are only copied into a new model."""
        self.tokens = self.joint = None
        if options.text and options.text not in (LEARNED, GLOVE):
            self.tokens = self.features[options.text] = sources.get_text_feature(
                options.text, options
            )
        if options.joint_text:
            self.joint = self.features[JOINT] = sources.get_text_feature(JOINT, options)
        self._fingerprints: dict[str, dict[str, str]] = {}
        if self.model.aligned_streams:
            self._require_one_sampling()
        for name, source in self.contexts.sources.items():
            location = source.directory if isinstance(source, Feature) else f"the {name}"
            resolve_clips(sources.clip_questions, source, str(location))

    def _get_stream(self, name: str) -> Stream:
        stream = self.sources.get_stream(name)
        space = self.options.joint_text and self.sources.get_joint_space(JOINT)
        return replace(stream, joint=bool(space) and self.sources.get_joint_space(name) == space)

    def _require_one_sampling(self) -> None:
        features = self.contexts.features
        samplings = [feature.settings.get("sampling", {}) for feature in features.values()]
        for sampling in samplings[1:]:
            if differences := describe_differences(samplings[0], sampling):
                names = " and ".join(features)
                raise ReelqaError(f"{names} were sampled differently: {'; '.join(differences)}")

    @disable_gc()
    def load_split(self, split: str, *, require_answers: bool = False) -> LoadedSplit:
        questions = self.dataset.load(split)
        if split == "train" and self.options.extra_data:
            classes = open_task(self.dataset, questions[0]).classes_of(questions)
            questions += self.dataset.extra_questions(self.options.extra_data, set(classes))
        unanswered = [question.id for question in questions if question.answer is None]
        if require_answers and unanswered:
            raise ReelqaError(
                f"{split} questions lack answers: ids {format_truncated_list(unanswered)}"
            )
        question_by_clip = {question.clip: question for question in questions}
        missing_streams = self._find_missing_streams(question_by_clip)
        usable = [question for question in questions if question.clip not in missing_streams]
        if missing_streams and not (usable and self.options.skip_missing):
            streams = sorted({stream for streams in missing_streams.values() for stream in streams})
            raise ReelqaError(
                f"{len(questions) - len(usable):,} of {len(questions):,} {split} questions are "
                f"about clips without {' or '.join(streams)}: "
                f"{format_truncated_list(missing_streams)}; add those"
                + self._suggest_alternatives(streams, len(usable), len(questions))
            )
        self._require_consistent_clips(
            q for clip, q in question_by_clip.items() if clip not in missing_streams
        )
        return LoadedSplit(split, usable, len(questions) - len(usable))

    def _find_missing_streams(
        self, question_by_clip: Mapping[str, Question]
    ) -> dict[str, list[str]]:
        """The streams that each clip lacks. Up to half of the clips may lack subtitles."""
        missing_streams = {
            clip: self.contexts.find_missing_streams(question)
            for clip, question in question_by_clip.items()
        }
        unsubtitled_count = sum(SUBTITLES in streams for streams in missing_streams.values())
        if 2 * unsubtitled_count <= len(question_by_clip) and not self.options.skip_missing:
            for streams in missing_streams.values():
                streams[:] = [name for name in streams if name != SUBTITLES]
        return {clip: streams for clip, streams in missing_streams.items() if streams}

    def _suggest_alternatives(
        self, missing_streams: Sequence[str], usable_count: int, total_count: int
    ) -> str:
        others = [name for name in self.streams if name not in missing_streams]
        alternatives = (
            f", or train without them, with --streams {' '.join(others)}" if others else ""
        )
        if 2 * usable_count >= total_count:
            alternatives += ", or leave the questions out with --skip-missing"
        return alternatives

    def _require_consistent_clips(self, questions: Iterable[Question]) -> None:
        features = self.contexts.features
        clips: dict[str, list[str]] = {stream: [] for stream in features}
        for question in questions:
            stream_by_content = {}
            for stream, feature in features.items():
                clip = self.contexts.get_clip_name(stream, question)
                clips[stream].append(clip)
                stream_by_content[feature.entry(clip).content] = stream
            stream_by_content.pop("", None)  # imported features do not know their source
            if len(stream_by_content) > 1:
                raise ReelqaError(
                    f"the {' and '.join(stream_by_content.values())} of {question.clip!r} come "
                    "from different versions of the clip; extract them again"
                )
        for stream, feature in features.items():
            feature.require_present(clips[stream])

    @disable_gc()
    def build_lexicon(self, training: Sequence[Question]) -> Lexicon:
        dataset = self.dataset
        answers = open_task(dataset, training[0]).classes_of(training)
        if self.tokens and not self.model.needs_words:
            return Lexicon([], answers)
        speech_streams = [name for name, stream in self.streams.items() if stream.kind == "cues"]
        counts = count_words(self.contexts.iterate_texts(training, speech_streams), dataset.words)
        if self.model.needs_words:  # it matches words between texts, so it needs them all
            labels = [name for name, stream in self.streams.items() if stream.kind == "labels"]
            extra_texts = [answer.replace("_", " ") for answer in answers]
            extra_texts += self.contexts.iterate_texts(training, labels) if labels else []
            counts |= count_words(extra_texts, dataset.words)
        words = select_most_frequent(counts, dataset.min_word_count, dataset.max_words)
        return Lexicon([*RESERVED, *words], answers)

    @disable_gc()
    def build_examples(self, loaded: LoadedSplit, lexicon: Lexicon) -> Examples:
        questions = loaded.questions
        task = open_task(self.dataset, questions[0], lexicon.answers)
        vocabulary = Vocabulary(lexicon.words, self.dataset.words) if lexicon.words else None
        examples = Examples(
            questions,
            self.contexts,
            create_row_selection(self.options, self.model, task),
            create_text_encoder(self.options, self.model, vocabulary, self.tokens),
            task,
            self.joint,
        )
        self._require_spans_inside(examples, loaded.split)
        if self.tokens and not self._is_covered(self.tokens, loaded):
            self._require_texts(str(self.options.text), self.contexts.iterate_texts(questions))
        if self.joint:
            choices = (choice for question in questions for choice in question.choices)
            self._require_texts(JOINT, [*choices, *lexicon.answers])
        return examples

    def _require_spans_inside(self, examples: Examples, split: str) -> None:
        outside_count = examples.span_counts[SPAN_OUTSIDE]
        span_count = sum(
            self.contexts.get_span(question) is not None for question in examples.questions
        )
        require_spans_inside(outside_count, span_count, split)

    def _is_covered(self, tokens: Feature, loaded: LoadedSplit) -> bool:
        keys = compute_text_set_keys(self.contexts, self._hash_split(loaded))
        return keys <= read_covered_keys(tokens)

    def _require_texts(self, name: str, texts: Iterable[str]) -> None:
        by_key = {text_key(text): text for text in set(texts)}
        self.require_embedded(name, self.features[name], by_key)

    def require_embedded(self, name: str, feature: Feature, by_key: Mapping[str, str]) -> None:
        missing = [f"{text!r:.40}" for key, text in by_key.items() if key not in feature]
        if missing:
            raise ReelqaError(
                f"{feature.directory} lacks {len(missing):,} texts, such as {min(missing)}; "
                f"run: {self.sources.format_embed_command(name, self.options)}"
            )
        feature.require_present(by_key)

    def require_lowercased_joint(self) -> None:
        """SigLIP 2 was trained on lower-case text, and reelqa 0.2 embedded texts as written."""
        joint = self.features.get(JOINT)
        if joint is None or "lowercase" in joint.settings.get("options", {}):
            return
        weights = (joint.record["provenance"].get("weights") or {}).get("source", "")
        if "siglip2" in weights.lower():
            flags = shlex.join(["--joint-weights", weights, "--replace-feature", joint.name])
            raise ReelqaError(
                f"{joint.directory} holds texts that were not lower-cased, as {weights} requires; "
                f"run: {self.sources.format_embed_command(JOINT, self.options)} {flags}"
            )

    def get_glove(self) -> Feature | None:
        return (
            self.sources.get_text_feature(GLOVE, self.options)
            if self.options.text == GLOVE
            else None
        )

    def get_feature_records(self) -> dict[str, Any]:
        records = {name: feature.record for name, feature in self.features.items()}
        glove = self.get_glove()
        return records | ({GLOVE: glove.record} if glove else {})

    def compute_fingerprint(self, loaded: LoadedSplit) -> Fingerprint:
        """Counts and hashes that show whether two runs read the same data."""
        counts = {"count": len(loaded.questions), "skipped": loaded.skipped}
        return {**counts, **self._hash_split(loaded)}

    @disable_gc()
    def _hash_split(self, loaded: LoadedSplit) -> dict[str, str]:
        if loaded.split not in self._fingerprints:
            self._fingerprints[loaded.split] = compute_fingerprints(self.contexts, loaded.questions)
        return self._fingerprints[loaded.split]
