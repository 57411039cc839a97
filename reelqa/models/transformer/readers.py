"""The transformer model's two readers, each of which answers a question by itself."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from reelqa.fusion.layers import Dropout
from reelqa.models.config import ModelConfig
from reelqa.models.transformer.layers import (
    HEAD_COUNT,
    EncoderLayer,
    SequenceLayout,
    SinusoidalEmbedding,
    attend,
    create_fusion,
    create_zero_linear,
)
from reelqa.streams.kinds import Stream

TEXT_VOTE = "text alone"
"""The vote of the question and its choices, without any stream."""

WORD_STD = 0.1
_PAIR_STD = 0.03
_PAIR_MULTIPLIER = 7919  # any prime, so that a pair and its reverse fall in different buckets
_CROSSING_BUCKETS = 2**18
_CROSSED_QUESTION_WORDS = 32
_CROSSED_CHOICE_WORDS = 8
_INITIAL_EVIDENCE_WEIGHT = 0.5
_EVIDENCE_WEIGHT_SCALE = 0.3
_INNER_DROPOUT = 0.1


@dataclass(frozen=True, kw_only=True)
class TransformerOptions:
    width: int = 128
    layers: int = 1
    """Of self-attention, for the texts and for each stream of vectors."""
    pair_buckets: int = 8192
    """Pairs of neighbouring words share this many embeddings."""
    matching: bool = True
    """Match words by their spelling, and read streams of text with the matching reader."""
    matching_width: int = 64
    """Of the matching reader."""
    probe_weight: float = 0.0
    """The share of the scores that comes from a linear probe, which is fitted separately."""
    dropout: float = 0.5
    """Before the scores."""
    row_dropout: float = 0.3
    """On the streams' standardised vectors."""


@dataclass(frozen=True)
class ReaderInput:
    """A text or a stream, for every question of a batch."""

    vectors: Tensor
    """(total, width), standardised."""
    layout: SequenceLayout
    times: Tensor | None = None
    words: Tensor | None = None
    """For a text, its word ids. BERT's tokens are not words, so these have their own layout."""
    word_layout: SequenceLayout | None = None
    word_vectors: Tensor | None = None
    """For a text, the frozen vector of each word, if the run has them."""


class Reader(nn.Module):
    """Scores the answers from the text alone, and from the text fused with each stream."""

    def __init__(self, config: ModelConfig, options: TransformerOptions) -> None:
        super().__init__()
        width = options.width
        self.fusions = nn.ModuleDict()
        self.evidence_weights = nn.ModuleDict()
        for name, stream in config.streams.items():
            self.fusions[name] = create_fusion(config, width)
            if config.task != "count" and (stream.is_text or stream.joint):
                self.evidence_weights[name] = create_zero_linear(width, 1)
        self.choice_gate = nn.Linear(width, width) if config.task == "choice" else None
        self.dropout = Dropout(options.dropout)
        self.row_dropout = Dropout(options.row_dropout)
        self.score = nn.Linear(width, config.classes or 1)
        self.word_projection = None
        if config.word_vector_width:
            self.word_projection = nn.Linear(config.word_vector_width, width, bias=False)
            nn.init.normal_(self.word_projection.weight, std=WORD_STD)

    def read_text(self, text: ReaderInput) -> Tensor:
        """One vector for each text, (texts, width)."""
        raise NotImplementedError

    def read_stream(self, name: str, stream: ReaderInput, attention_query: Tensor) -> Tensor:
        """What a stream holds for (questions, k, width) queries, as (questions, k or 1, width)."""
        raise NotImplementedError

    def forward(
        self,
        question: ReaderInput,
        choices: ReaderInput | None,
        streams: Mapping[str, ReaderInput],
        evidence: Mapping[str, Tensor],
    ) -> dict[str, Tensor]:
        """Votes of shape (questions, choices or classes or 1), whose sum is the reader's scores."""
        question_vector = self.read_text(question)[:, None]
        query = question_vector
        attention_query = question_vector
        if choices and self.choice_gate:
            choice_vectors = self.read_text(choices).unflatten(0, (len(question_vector), -1))
            query = choice_vectors * (1 + self.choice_gate(self.dropout(question_vector)))
            attention_query = question_vector + choice_vectors

        votes = {TEXT_VOTE: self._compute_vote(query)}
        for name, stream in streams.items():
            context = self.read_stream(name, stream, attention_query).tanh()
            votes[name] = self._compute_vote(self.fusions[name](query, context))
        for name, signal in evidence.items():
            # The question decides how far to trust it: much for "what", little for "how many".
            change = self.evidence_weights[name](self.dropout(question_vector[:, 0]))
            votes[name] = (
                votes[name] + (_INITIAL_EVIDENCE_WEIGHT + _EVIDENCE_WEIGHT_SCALE * change) * signal
            )
        return votes

    def _compute_vote(self, vectors: Tensor) -> Tensor:
        return self.score(self.dropout(vectors)).flatten(1)


class BagReader(Reader):
    """Ignores order: a text is the sum of its words and word pairs, and a stream its mean row."""

    word_codes: Tensor

    def __init__(self, config: ModelConfig, options: TransformerOptions) -> None:
        super().__init__(config, options)
        self.words = nn.Embedding(config.vocabulary_size, options.width)
        self.pairs = nn.Embedding(options.pair_buckets, options.width)
        nn.init.normal_(self.words.weight, std=WORD_STD)
        nn.init.normal_(self.pairs.weight, std=_PAIR_STD)
        # Pairs are hashed from codes, not ids, so that they survive a change of vocabulary.
        self.register_buffer("word_codes", torch.randint(1, 2**31, (config.vocabulary_size,)))
        self.crossings = nn.Parameter(torch.zeros(_CROSSING_BUCKETS)) if self.choice_gate else None
        self.project = nn.ModuleDict()
        for name, stream in config.streams.items():
            self.project[name] = nn.Linear(stream.width or options.width, options.width)

    def forward(
        self,
        question: ReaderInput,
        choices: ReaderInput | None,
        streams: Mapping[str, ReaderInput],
        evidence: Mapping[str, Tensor],
    ) -> dict[str, Tensor]:
        votes = super().forward(question, choices, streams, evidence)
        if choices:
            votes[TEXT_VOTE] = votes[TEXT_VOTE] + self._score_word_pairs(question, choices)
        return votes

    def _score_word_pairs(self, question: ReaderInput, choices: ReaderInput) -> Tensor:
        """Sum a weight for each word of the question with each of a choice: guitar with strum."""
        assert self.crossings is not None
        question_codes = self._get_first_codes(question, _CROSSED_QUESTION_WORDS)[:, None, None]
        choice_codes = self._get_first_codes(choices, _CROSSED_CHOICE_WORDS)
        choice_codes = choice_codes.unflatten(0, (len(question_codes), -1))[..., None]
        buckets = _hash_pair(question_codes, choice_codes, _CROSSING_BUCKETS)
        weights = self.crossings.index_select(0, buckets.flatten()).view(buckets.shape)
        mask = (question_codes > 0) & (choice_codes > 0)
        return (self.dropout(weights) * mask).sum((2, 3))

    def _get_first_codes(self, text: ReaderInput, max_count: int) -> Tensor:
        """(texts, up to `max_count`), with 0 for padding."""
        assert text.words is not None and text.word_layout
        return text.word_layout.pad(self.word_codes[text.words, None])[:, :max_count, 0]

    def read_text(self, text: ReaderInput) -> Tensor:
        assert text.words is not None and text.word_layout
        codes = self.word_codes[text.words]
        previous = codes.roll(1) * text.word_layout.has_previous
        pairs = _hash_pair(previous, codes, self.pairs.num_embeddings)
        summary = text.word_layout.sum(self.words(text.words) + self.pairs(pairs))
        if self.word_projection and text.word_vectors is not None:
            summary = summary + self.word_projection(text.word_layout.sum(text.word_vectors))
        return summary

    def read_stream(self, name: str, stream: ReaderInput, attention_query: Tensor) -> Tensor:
        if stream.word_layout:
            summary = self.read_text(stream) / stream.word_layout.lengths[:, None].sqrt()
        else:
            summary = stream.layout.mean(stream.vectors)
        return self.project[name](self.row_dropout(summary))[:, None]


class AttentionReader(Reader):
    """Encodes texts and streams with self-attention, and lets each choice attend to each stream."""

    def __init__(self, config: ModelConfig, options: TransformerOptions) -> None:
        super().__init__(config, options)
        width = options.width
        is_pretrained = config.embedded_text or config.glove
        self.text_project = nn.Linear(config.text_width, width) if is_pretrained else nn.Identity()
        if is_pretrained:
            self.word_projection = None
        self.text_encoder = _Encoder(Stream("cues"), options)
        self.word_weights = nn.Linear(width, HEAD_COUNT)
        self.text_norm = nn.LayerNorm(width)
        self.project = nn.ModuleDict()
        self.encoders = nn.ModuleDict()
        self.queries = nn.ModuleDict()
        for name, stream in config.streams.items():
            self.queries[name] = nn.Linear(width, width)
            if not stream.is_text:
                self.project[name] = nn.Linear(stream.width, width)
                self.encoders[name] = _Encoder(stream, options)

    def read_text(self, text: ReaderInput) -> Tensor:
        layout = text.layout
        words = self._embed_tokens(text)
        tokens = self.text_encoder(words, text)
        logits = layout.pad(self.word_weights(tokens))
        logits = logits.masked_fill(~layout.mask[:, :, None], -torch.inf)
        weights = layout.join(logits.softmax(1))
        weighted = tokens.unflatten(1, (HEAD_COUNT, -1)) * weights[:, :, None]
        # Adding the plain words keeps texts apart while the encoder is still learning.
        return self.text_norm(layout.sum(weighted.flatten(1) + words))

    def read_stream(self, name: str, stream: ReaderInput, attention_query: Tensor) -> Tensor:
        if name in self.encoders:
            rows = self.encoders[name](self.project[name](self.row_dropout(stream.vectors)), stream)
        else:
            rows = self.text_encoder(self._embed_tokens(stream), stream)
        padded = stream.layout.pad(rows)
        return attend(self.queries[name](attention_query), padded, padded, stream.layout.mask)

    def _embed_tokens(self, text: ReaderInput) -> Tensor:
        tokens = self.text_project(text.vectors)
        return tokens + self.word_projection(text.word_vectors) if self.word_projection else tokens


class _Encoder(nn.Module):
    """Adds position embeddings to a sequence's vectors, and applies the layers."""

    def __init__(self, stream: Stream, options: TransformerOptions) -> None:
        super().__init__()
        width = options.width
        self.first_norm = nn.LayerNorm(width)
        self.position = SinusoidalEmbedding(width, 4, 512) if stream.is_text else None
        is_timed = stream.kind in ("rows", "grid")
        self.seconds = SinusoidalEmbedding(width, 1, 4096) if is_timed else None
        self.progress = SinusoidalEmbedding(width, 0.25, 4) if is_timed else None
        self.cells = nn.Embedding(stream.cells, width) if stream.kind == "grid" else None
        if self.cells:
            nn.init.normal_(self.cells.weight, std=WORD_STD)
        self.dropout = Dropout(_INNER_DROPOUT)
        self.layers = nn.ModuleList(
            EncoderLayer(width, _INNER_DROPOUT) for _ in range(options.layers)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, vectors: Tensor, source: ReaderInput) -> Tensor:
        layout = source.layout
        rows = self.first_norm(vectors)
        if self.position:
            rows = rows + self.position(layout.positions)
        if self.seconds and self.progress:
            rows = rows + self.seconds(source.times) + self.progress(layout.compute_progress())
        if self.cells:
            rows = rows + self.cells(layout.positions % self.cells.num_embeddings)
        rows = self.dropout(rows)
        for layer in self.layers:
            rows = layer(rows, layout)
        return self.norm(rows)


def _hash_pair(first: Tensor, second: Tensor, buckets: int) -> Tensor:
    return (_PAIR_MULTIPLIER * first + second) % buckets
