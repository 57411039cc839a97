"""The matching reader, which scores each choice against a stream of text."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from reelqa.datasets.tokens import RESERVED, UNKNOWN
from reelqa.fusion.layers import Dropout
from reelqa.models.config import ModelConfig
from reelqa.models.transformer import overlap
from reelqa.models.transformer.layers import SequenceLayout, create_fusion
from reelqa.models.transformer.overlap import Cues, Overlap, Words
from reelqa.streams.batch import Batch

_LEARNED_WORD_COUNT = 4096
_WORD_DROPOUT = 0.3
_OUTPUT_DROPOUT = 0.1
_SIMILARITY_SCALE = 5
_INITIAL_OVERLAP_WEIGHT = 2.0


class WordEmbedding(nn.Module):
    """A projection of each word's frozen vector, plus a learned vector for the commonest words.

    A learned vector for a rare word would memorise its few training questions.
    """

    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self.learned = nn.Embedding(min(config.vocabulary_size, _LEARNED_WORD_COUNT), width)
        self.project = nn.Parameter(0.3 * torch.randn(config.word_vector_width, width))
        nn.init.normal_(self.learned.weight, std=0.1)

    def forward(self, words: Words) -> Tensor:
        is_unknown = words.ids >= self.learned.num_embeddings
        if self.training:
            is_dropped = torch.rand(len(words.ids), device=words.ids.device) < _WORD_DROPOUT
            is_unknown |= is_dropped & (words.ids >= len(RESERVED))
        ids = words.ids.masked_fill(is_unknown, RESERVED.index(UNKNOWN))
        return torch.addmm(self.learned(ids), words.vectors, self.project)


class Convolution(nn.Module):
    """A residual convolution of width 3 over joined sequences."""

    def __init__(self, width: int, dilation: int = 1) -> None:
        super().__init__()
        self.dilation = dilation
        self.norm = nn.LayerNorm(width)
        self.window = nn.Linear(3 * width, width)

    def forward(self, rows: Tensor, layout: SequenceLayout) -> Tensor:
        window = layout.gather_window(self.norm(rows), self.dilation)
        return rows + self.window(window).relu()


class Alignment(nn.Module):
    """Each word attends to another text, with a bonus for similar words, and is fused with it."""

    def __init__(self, width: int, fusion: nn.Module) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.other_norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.similarity_weight = nn.Parameter(torch.ones(()))
        self.fusion = fusion
        self.output = nn.Linear(2 * width, width)

    def forward(
        self,
        rows: Tensor,
        layout: SequenceLayout,
        others: Tensor,
        other_layout: SequenceLayout,
        similarity: Tensor,
    ) -> Tensor:
        normalized = self.norm(rows)
        keys = other_layout.pad(self.other_norm(others))
        queries = layout.pad(self.query(normalized) / math.sqrt(rows.shape[1]))
        mask = torch.where(other_layout.mask, 0, -torch.inf)[:, None]
        bias = torch.addcmul(mask, similarity, _SIMILARITY_SCALE * self.similarity_weight)
        weights = torch.baddbmm(bias, queries, keys.mT).softmax(2)
        attended = layout.join(weights @ keys)
        fused = torch.cat([attended, self.fusion(normalized, attended)], 1)
        return rows + self.output(fused).relu()


class MatchingReader(nn.Module):
    """Encodes the stream once for all choices, word by word and cue by cue."""

    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self.question_input = nn.Linear(overlap.QUESTION_FEATURE_COUNT, width)
        self.question_layers = nn.ModuleList([Convolution(width), Convolution(width, 2)])
        self.question_norm = nn.LayerNorm(width)
        self.question_summary = nn.Linear(2 * width, width)

        self.stream_input = nn.Linear(overlap.STREAM_FEATURE_COUNT, width)
        self.stream_layers = nn.ModuleList([Convolution(width), Convolution(width, 2)])
        self.cue_input = nn.Linear(overlap.CUE_FEATURE_COUNT, width)
        self.cue_summary = nn.Linear(3 * width, width)
        self.cue_layers = nn.ModuleList([Convolution(width), Convolution(width)])
        self.cue_norm = nn.LayerNorm(width)
        self.cue_to_words = nn.Linear(width, width)

        self.choice_input = nn.Linear(overlap.CHOICE_FEATURE_COUNT, width)
        self.choice_layers = nn.ModuleList([Convolution(width), Convolution(width)])
        self.choice_to_stream = Alignment(width, create_fusion(config, width))
        self.choice_norm = nn.LayerNorm(width)

        self.pair_input = nn.Linear(overlap.CHOICE_CUE_FEATURE_COUNT, width)
        self.pair_cue = nn.Linear(width, width)
        self.pair_choice = nn.Linear(width, width)
        self.pair_output = nn.Linear(width, width)

        self.dropout = Dropout(_OUTPUT_DROPOUT)
        self.hidden = nn.Linear(4 * width, 2 * width)
        self.question_gate = nn.Linear(width, 2 * width)
        self.score = nn.Linear(2 * width, 1)
        self.overlap_weight = nn.Parameter(torch.tensor(_INITIAL_OVERLAP_WEIGHT))

    def forward(
        self, batch: Batch, stream_name: str, embedding: WordEmbedding, word_vectors: Tensor
    ) -> Tensor:
        """Scores of shape (questions, choices)."""
        assert batch.choices
        context = batch.contexts[stream_name]
        choice_lengths = batch.choices.word_ids.lengths.reshape(len(batch), -1)
        question = Words(batch.question, batch.question.word_ids.lengths, word_vectors)
        choices = Words(batch.choices, choice_lengths.sum(1), word_vectors)
        stream = Words(context, context.word_ids.lengths, word_vectors)
        cues = Cues(context, stream)
        choice_layout = SequenceLayout(choice_lengths.flatten(), word_vectors.device)
        choice_mask = batch.offered
        if choice_mask is None:
            choice_mask = word_vectors.new_ones(choice_lengths.shape, dtype=torch.bool)
        features = overlap.compute_overlap(
            question, choices, stream, cues, choice_layout, choice_mask
        )

        question_rows = embedding(question) + self.question_input(features.question_features)
        for layer in self.question_layers:
            question_rows = layer(question_rows, question.layout)
        question_vector = self._summarize_question(question_rows, question.layout)

        cue_rows = self.cue_input(features.cue_features)
        stream_rows = embedding(stream) + self.stream_input(features.stream_features)
        stream_rows = stream_rows + cues.word_layout.broadcast(cue_rows)
        for layer in self.stream_layers:
            stream_rows = layer(stream_rows, stream.layout)
        cue_rows = self._encode_cues(cue_rows, stream_rows, question_vector, cues, features)
        stream_rows = stream_rows + cues.word_layout.broadcast(self.cue_to_words(cue_rows))

        rows = embedding(choices) + self.choice_input(features.choice_features)
        rows = self.choice_layers[0](rows, choice_layout)
        rows = self.choice_to_stream(
            rows, choices.layout, stream_rows, stream.layout, features.choice_stream_similarity
        )
        choice_rows = self.choice_norm(self.choice_layers[1](rows, choice_layout))
        choice_means = choice_layout.mean(choice_rows).unflatten(0, choice_lengths.shape)
        choice_maxima = choice_layout.max(choice_rows).unflatten(0, choice_lengths.shape)

        pair_summary = self._summarize_pairs(choice_means, cue_rows, cues.layout, features)
        summary = self.dropout(torch.cat([choice_means, choice_maxima, pair_summary], 2))
        gate = 1 + self.question_gate(question_vector).tanh()
        scores = self.score(functional.relu(self.hidden(summary) * gate[:, None]))[..., 0]
        # The share of a choice's words in the stream is right before any training, on little data.
        overlap_share = choice_layout.mean(features.choice_features[:, :1]).view(scores.shape)
        return scores + self.overlap_weight * overlap_share

    def _summarize_question(self, rows: Tensor, layout: SequenceLayout) -> Tensor:
        """The first word, such as "who" or "why", says which kind of answer is expected."""
        rows = self.question_norm(rows)
        return self.question_summary(torch.cat([layout.max(rows), layout.pad(rows)[:, 0]], 1))

    def _encode_cues(
        self,
        cue_rows: Tensor,
        word_rows: Tensor,
        question_vector: Tensor,
        cues: Cues,
        features: Overlap,
    ) -> Tensor:
        word_layout = cues.word_layout
        content = word_layout.sum(word_rows) / (2 * word_layout.lengths[:, None].sqrt())
        speaker = word_layout.sum(word_rows * features.is_speaker[:, None])
        summary = torch.cat([content, speaker, cues.layout.broadcast(question_vector)], 1)
        cue_rows = cue_rows + self.cue_summary(summary)
        for layer in self.cue_layers:
            cue_rows = layer(cue_rows, cues.layout)
        return self.cue_norm(cue_rows)

    def _summarize_pairs(
        self,
        choice_vectors: Tensor,
        cue_rows: Tensor,
        cue_layout: SequenceLayout,
        features: Overlap,
    ) -> Tensor:
        """Encode each choice with each cue, and pool over the cues."""
        pairs = self.pair_input(cue_layout.join(features.choice_cue_features.transpose(1, 2)))
        pairs = pairs + self.pair_cue(cue_rows)[:, None]
        pairs = pairs + cue_layout.broadcast(self.pair_choice(choice_vectors))
        pairs = self.pair_output(pairs.relu()).relu().flatten(1)
        pooled = [cue_layout.max(pairs), cue_layout.mean(pairs)]
        return torch.cat([values.view(choice_vectors.shape) for values in pooled], 2)
