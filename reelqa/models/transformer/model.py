"""The model for a user's own data: any streams, any kind of answer, and defaults that fit its size.

Two readers each learn to answer alone, and their scores are averaged. One is a bag of words and
mean rows, which is hard to beat on little data. The other attends over words and timed rows. They
make different mistakes, so the average is better than either. A matching reader scores choices
against each stream of text, and its vote is added to both. On a small dataset, all of them
overfit more than a linear probe does, so the scores are also averaged with a probe's.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from reelqa import fusion
from reelqa.models.base import Model, Result, TrainingSet
from reelqa.models.config import DataSummary, ModelConfig
from reelqa.models.linear.model import LinearProbe
from reelqa.models.transformer.evidence import AnswerSimilarity, WordOverlap
from reelqa.models.transformer.layers import (
    HEAD_COUNT,
    RowStandardiser,
    SequenceLayout,
    Standardiser,
)
from reelqa.models.transformer.matching import MatchingReader, WordEmbedding
from reelqa.models.transformer.readers import (
    TEXT_VOTE,
    WORD_STD,
    AttentionReader,
    BagReader,
    ReaderInput,
    TransformerOptions,
)
from reelqa.models.transformer.recipes import get_probe_weight, get_training_defaults, select_recipe
from reelqa.streams.batch import AnswerClasses, Batch, Sequences
from reelqa.streams.kinds import Stream
from reelqa.tasks import TASKS
from reelqa.util.errors import ReelqaError, require_positive
from reelqa.util.registry import is_external

_MAX_SAMPLED_QUESTIONS = 2048
_MAX_SAMPLED_ELEMENTS = 50_000_000  # 200 MB
_QUESTION_OVERLAP_SCALE = 5  # so that the weight reaches its final size early in training


@dataclass
class _ReadersResult(Result):
    reader_scores: list[Tensor] = field(default_factory=list)


class Transformer(Model):
    Options = TransformerOptions  # type: ignore[assignment]
    options: TransformerOptions  # type: ignore[assignment]

    tasks = ("choice", "word", "count")
    stream_kinds = ("rows", "grid", "items", "cues", "labels")
    needs_words = True
    takes_joint_text = True
    takes_word_vectors = True
    word_tables = (
        "embedding.weight",
        "bag.words.weight",
        "bag.word_codes",
        "shared_words.log_weights",
        "question_words.log_weights",
        "word_embedding.learned.weight",
    )
    class_tables = (
        "bag.score.weight",
        "bag.score.bias",
        "attention.score.weight",
        "attention.score.bias",
        "class_embeddings",
    )
    prepared_tables: tuple[str, ...] = (
        "shared_words.class_words",
        "shared_words.class_spellings",
        "question_words.class_words",
        "question_words.class_spellings",
        "word_vectors",
    )

    class_embeddings: Tensor

    @classmethod
    def default_streams(
        cls, available: Mapping[str, Stream], options: Mapping[str, Any]
    ) -> tuple[str, ...]:
        return LinearProbe.default_streams(available, options)

    @classmethod
    def default_options(cls, data: DataSummary) -> dict[str, Any]:
        recipe = select_recipe(data)
        return {
            "width": recipe.width,
            "pair_buckets": recipe.pair_buckets,
            "probe_weight": get_probe_weight(data),
        }

    @classmethod
    def default_training(cls, data: DataSummary) -> dict[str, Any]:
        return get_training_defaults(data)

    @classmethod
    def default_operator(cls, name: str, options: Mapping[str, Any]) -> dict[str, Any]:
        """Only sizes, to fit the width. The readers do their own dropout and normalising."""
        if is_external(name):
            return {}
        width = options["width"]
        sizes = {"hidden_dim": 2 * width, "chunks": math.gcd(width, 16), "rank": 4}
        declared = fusion.default_options(name)
        declared_sizes = {key: value for key, value in sizes.items() if key in declared}
        if fusion.usual_hidden_dim(name, 2 * width) != 2 * width:  # its size grows with the cube
            declared_sizes["hidden_dim"] = width // 2
        return declared_sizes

    @classmethod
    def needs_spellings(cls, options: Mapping[str, Any]) -> bool:
        return bool(options.get("matching", TransformerOptions.matching))

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        options = TransformerOptions(**config.options)
        require_positive(
            width=options.width,
            layers=options.layers,
            pair_buckets=options.pair_buckets,
            matching_width=options.matching_width,
        )
        if not 0 <= options.probe_weight <= 1:
            raise ReelqaError(f"probe_weight must be in [0, 1], got {options.probe_weight}")
        if options.width % HEAD_COUNT:
            raise ReelqaError(
                f"the transformer's width must be a multiple of {HEAD_COUNT}, not {options.width}"
            )

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        text_streams = [name for name, stream in config.streams.items() if stream.is_text]
        is_pretrained = config.embedded_text or config.glove
        has_matching = self.options.matching and config.task == "choice"
        matched_streams = text_streams if has_matching else []
        # The matching reader knows only words, so GloVe's or BERT's vectors need the other two.
        self.reader_streams = {
            name: stream
            for name, stream in config.streams.items()
            if is_pretrained or name not in matched_streams
        }
        self.bag = None
        self.attention = None
        if not is_pretrained:
            self.embedding = None
        if self.reader_streams or not matched_streams:
            if not is_pretrained:  # so the table need not be GloVe's width
                self.embedding = nn.Embedding(config.vocabulary_size, self.options.width)
                nn.init.normal_(self.embedding.weight, std=WORD_STD)
            reader_config = replace(config, streams=self.reader_streams)
            self.bag = BagReader(reader_config, self.options)
            self.attention = AttentionReader(reader_config, self.options)
        width = self.options.matching_width
        self.word_embedding = WordEmbedding(config, width) if matched_streams else None
        self.matching = nn.ModuleDict(
            {name: MatchingReader(config, width) for name in matched_streams}
        )
        self.text_scale = Standardiser(config.text_width) if config.embedded_text else None
        self.count_scale = Standardiser(1) if config.task == "count" else None
        self.row_scales = nn.ModuleDict()
        self.similarities = nn.ModuleDict()
        self.shared_words = None
        ranks = TASKS[config.task].ranks
        for name, stream in config.streams.items():
            if not stream.is_text:
                self.row_scales[name] = RowStandardiser(stream.width)
            if ranks and stream.joint and config.joint_width:
                self.similarities[name] = AnswerSimilarity(stream.width)
        if ranks and any(stream.is_text for stream in self.reader_streams.values()):
            self.shared_words = WordOverlap(
                config.vocabulary_size, config.classes, by_spelling=self.options.matching
            )
        self.question_words = None
        if self.options.matching and config.task == "word":
            self.question_words = WordOverlap(
                config.vocabulary_size, config.classes, by_spelling=True
            )
            self.question_overlap_weight = nn.Parameter(torch.zeros(()))
        self.register_buffer("class_embeddings", torch.zeros(config.classes, config.joint_width))
        self.probe = None
        if self.options.probe_weight:
            with torch.random.fork_rng(devices=[]):
                self.probe = LinearProbe(replace(config, options={}, word_vector_width=0))
            self.probe.requires_grad_(False)
            self.prepared_tables += tuple(self.probe.state_dict(prefix="probe."))

    def solve(self, data: TrainingSet) -> None:
        if self.probe:
            self.probe.solve(data)

    @torch.no_grad()
    def prepare(self, batches: Iterable[Batch], classes: AnswerClasses) -> None:
        sample = _sample_batches(batches)
        if classes.joint is not None:
            self.class_embeddings.copy_(classes.joint)
        for overlap in (self.shared_words, self.question_words):
            if overlap and classes.words:
                overlap.fit(classes.words)
        if self.text_scale:
            texts = [text for batch in sample for text in self._list_texts(batch)]
            self.text_scale.fit(torch.cat([text.rows for text in texts]))
        if self.count_scale:
            self.count_scale.fit(torch.cat([batch.target for batch in sample]).float()[:, None])
        for name, scale in self.row_scales.items():
            assert isinstance(scale, Standardiser)
            scale.fit(torch.cat([batch.contexts[name].rows for batch in sample]))
        for name, similarity in self.similarities.items():
            assert isinstance(similarity, AnswerSimilarity)
            similarity.fit(
                [(batch.contexts[name], self._get_answer_embeddings(batch)) for batch in sample]
            )

    def forward(self, batch: Batch) -> Result:
        shared_votes = {
            name: reader(batch, name, self.word_embedding, self.word_vectors)
            for name, reader in self.matching.items()
        }
        if self.question_words:  # most datasets never answer with a word of the question
            weight = _QUESTION_OVERLAP_SCALE * self.question_overlap_weight
            shared_votes[TEXT_VOTE] = weight * self.question_words(batch.question, None)
        votes_by_reader = self._compute_reader_votes(batch) or [{}]
        for reader_votes in votes_by_reader:
            for name, vote in shared_votes.items():
                reader_votes[name] = reader_votes.get(name, 0) + vote
        reader_scores = [torch.stack(list(votes.values())).sum(0) for votes in votes_by_reader]
        votes = {
            name: torch.stack([reader_votes[name] for reader_votes in votes_by_reader]).mean(0)
            for name in votes_by_reader[0]
        }
        if self.count_scale:
            mean, spread = self.count_scale.mean, self.count_scale.spread
            reader_scores = [mean + spread * scores[:, 0] for scores in reader_scores]
            votes = {}
        scores = torch.stack(reader_scores).mean(0)
        if self.probe and not self.training:
            probe_result = self.probe(batch)
            share = self.options.probe_weight
            scores = (1 - share) * scores + share * probe_result.scores
            votes = {
                name: (1 - share) * votes.get(name, 0) + share * vote
                for name, vote in probe_result.votes.items()
            }
        return _ReadersResult(scores, votes, reader_scores=reader_scores)

    def losses(self, result: Result, batch: Batch) -> Tensor:
        """Each reader has its own loss. With one loss, the quicker would leave the other idle."""
        assert isinstance(result, _ReadersResult)
        task = TASKS[self.config.task]
        smoothing = self.config.label_smoothing
        losses = [task.losses(scores, batch, smoothing) for scores in result.reader_scores]
        return torch.stack(losses).mean(0)

    def _compute_reader_votes(self, batch: Batch) -> list[dict[str, Tensor]]:
        if self.bag is None or self.attention is None:
            return []
        question = self._prepare_text(batch.question)
        choices = self._prepare_text(batch.choices) if batch.choices else None
        streams = {name: self._prepare_stream(name, batch) for name in self.reader_streams}
        evidence = self._compute_evidence(batch)
        return [
            reader(question, choices, streams, evidence) for reader in (self.bag, self.attention)
        ]

    def _list_texts(self, batch: Batch) -> list[Sequences]:
        texts = [batch.question, *([batch.choices] if batch.choices else [])]
        for name, stream in self.config.streams.items():
            if stream.is_text:
                texts.append(batch.contexts[name])
        return texts

    def _prepare_text(self, text: Sequences) -> ReaderInput:
        vectors = self.embed(text).rows
        if self.text_scale:
            vectors = self.text_scale(vectors)
        layout = SequenceLayout(text.lengths, vectors.device)
        word_layout = SequenceLayout(text.words.lengths, vectors.device) if text.words else layout
        ids = text.word_ids.rows
        word_vectors = self.word_vectors[ids] if self.config.word_vector_width else None
        return ReaderInput(
            vectors, layout, words=ids, word_layout=word_layout, word_vectors=word_vectors
        )

    def _prepare_stream(self, name: str, batch: Batch) -> ReaderInput:
        context = batch.contexts[name]
        if self.config.streams[name].is_text:
            return self._prepare_text(context)
        vectors = self.row_scales[name](context.rows)
        return ReaderInput(vectors, SequenceLayout(context.lengths, vectors.device), context.times)

    def _compute_evidence(self, batch: Batch) -> dict[str, Tensor]:
        evidence = {}
        for name, similarity in self.similarities.items():
            evidence[name] = similarity(batch.contexts[name], self._get_answer_embeddings(batch))
        for name, stream in self.reader_streams.items():
            if self.shared_words and stream.is_text:
                evidence[name] = self.shared_words(batch.contexts[name], batch.choices)
        return evidence

    def _get_answer_embeddings(self, batch: Batch) -> Tensor:
        """The image-text embeddings of the choices, or else of the classes."""
        return self.class_embeddings if batch.joint is None else batch.joint


def _sample_batches(batches: Iterable[Batch]) -> list[Batch]:
    """Enough batches to measure means and spreads, in bounded time and memory."""
    sample = []
    questions = 0
    element_count = 0
    for batch in batches:
        sample.append(batch)
        questions += len(batch)
        inputs = [batch.question, batch.choices, *batch.contexts.values()]
        element_count += sum(sequences.rows.numel() for sequences in inputs if sequences)
        if questions >= _MAX_SAMPLED_QUESTIONS or element_count >= _MAX_SAMPLED_ELEMENTS:
            break
    return sample
