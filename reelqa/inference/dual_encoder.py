"""A dual encoder such as SigLIP selects the answer whose text is most similar to the frames."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from reelqa.datasets import Question
from reelqa.features.deferred import pretrained, transformers
from reelqa.features.image_encoder import ImageEncoder
from reelqa.features.joint_text import JointText, needs_lowercase
from reelqa.features.segments import VideoSegment
from reelqa.features.weights import Checkpoint, Weights, fetch_weights
from reelqa.inference import prompts
from reelqa.inference.base import FeatureSource, Prediction
from reelqa.inference.joint_space import normalize_vectors
from reelqa.inference.zero_shot import (
    WEIGHTS_HINT,
    PredictorSpec,
    Workload,
    ZeroShotPredictor,
    reject_options,
)
from reelqa.runs.zero_shot_options import AnswerOptions, ZeroShotOptions
from reelqa.store import Feature, Store
from reelqa.util.component_options import split_pair
from reelqa.util.errors import ReelqaError, format_truncated_list

_LOWERCASE = "lowercase"
_MAX_CACHED_TEXT_COUNT = 2**15
_GENERATIVE_OPTIONS = (
    "precision",
    "frames_as",
    "processor_options",
    "scoring",
    "rotate",
    "max_new_tokens",
)


class DualEncoderPredictor(ZeroShotPredictor):
    ranks_training_answers = True
    batch_size = 1

    def __init__(self, spec: PredictorSpec) -> None:
        super().__init__(spec)
        self._directory = Path(spec.weights.path)
        self._captions = dict(split_pair(pair, "--captions") for pair in self.options.captions)
        self._text_vectors: dict[str, np.ndarray] = {}
        self._last_segment_vector: tuple[VideoSegment, np.ndarray] | None = None

    @classmethod
    def fetch_checkpoint(
        cls, source: str, revision: str, options: AnswerOptions, local_copy_count: int
    ) -> tuple[Weights, tuple[str, ...]]:
        reject_options(options, _GENERATIVE_OPTIONS, f"{source} is a joint encoder")
        checkpoint = Checkpoint(source, parts=("images", "tokenizer"))
        weights = fetch_weights(checkpoint, WEIGHTS_HINT, revision)
        return weights, (_LOWERCASE,) if needs_lowercase(Path(weights.path)) else ()

    @cached_property
    def _text_encoder(self) -> JointText:
        return JointText(self._directory, joint_space=self.spec.weights.sha256)

    @cached_property
    def _image_encoder(self) -> ImageEncoder:
        encoder = ImageEncoder(self._directory, joint_space=self.spec.weights.sha256)
        encoder.requested_outputs = ("frames",)
        return encoder

    def load_model(self) -> None:
        _ = self._text_encoder

    def get_prompt(self, task_name: str) -> str:
        return prompts.DUAL_ENCODER.resolve(self.options.prompt, task_name)

    def select_rows(self, options: ZeroShotOptions, store: Store | None) -> Feature | None:
        if store is None or (options.clips and options.feature not in store):
            return None
        feature = store[options.feature]
        weights = self.spec.weights
        if feature.record["provenance"].get("joint_space") != weights.sha256:
            raise ReelqaError(
                f"{feature.directory} does not lie in the joint space of {self.name}. Name another "
                "with --feature, give --clips instead of --store, or extract it with "
                f"--features frames --frames-weights {shlex.quote(weights.source)}"
            )
        return feature

    def check_question(self, question: Question) -> None:
        self.get_prompt("choice" if question.choices else "free")

    def check_workload(self, workload: Workload) -> None:
        candidates = workload.source.candidates
        all_choices = (q.choices for batch in workload.all_batches for q in batch.questions)
        if unused := self._captions.keys() - set(candidates).union(*all_choices):
            listed = format_truncated_list(sorted(unused))
            raise ReelqaError(f"--captions names {listed}, which no question offers")

        tokenizer = pretrained.load_tokenizer(self._directory)
        config = pretrained.load_pretrained(transformers.AutoConfig, self._directory)
        max_token_count = pretrained.get_max_token_count(tokenizer, config.text_config)
        questions = [question for batch in workload.pending for question in batch.questions]
        for question in questions[:1] if candidates else questions:
            texts = self._format_answers(question, workload.source)
            if self.options.blind:
                texts.append(question.text)
            _require_texts_fit(tokenizer, max_token_count, texts)

    def predict(self, questions: Sequence[Question], source: FeatureSource) -> list[Prediction]:
        return [self._predict_one(question, source) for question in questions]

    def _predict_one(self, question: Question, source: FeatureSource) -> Prediction:
        if self.options.blind:  # the question replaces the frames
            target = self._embed_texts([question.text])[0]
        else:
            target = self._embed_segment(question, source)
        similarities = self._embed_texts(self._format_answers(question, source)) @ target
        logits = self._text_encoder.details["logit_scale"] * similarities
        answers = question.choices or source.candidates
        prediction = Prediction.from_scores(
            logits, source.get_segment(question).to_question(question.text, answers)
        )
        if question.choices:
            return prediction
        return replace(prediction, value=None, options=[], probabilities=[])

    def _format_answers(self, question: Question, source: FeatureSource) -> list[str]:
        """The text that represents each answer: its caption, or else the filled prompt."""
        template = self.get_prompt("choice" if question.choices else source.task_name)
        if self.options.blind:
            template = "{answer}"
        return [
            self._captions.get(answer)
            or prompts.fill_template(template, question=question.text, answer=answer)
            for answer in question.choices or source.candidates
        ]

    def _embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """(texts, width) unit vectors."""
        vectors = self._text_vectors
        encoder = self._text_encoder
        if len(vectors) > _MAX_CACHED_TEXT_COUNT:
            vectors.clear()
        if new_texts := [text for text in dict.fromkeys(texts) if text not in vectors]:
            normalized_texts = [encoder.normalize_text(text) for text in new_texts]
            _require_texts_fit(encoder.tokenizer, encoder.max_tokens, normalized_texts)
            new_vectors = normalize_vectors(encoder.compute(new_texts)["joint"][:, 0])
            vectors.update(zip(new_texts, new_vectors, strict=True))
        return np.stack([vectors[text] for text in texts])

    def _embed_segment(self, question: Question, source: FeatureSource) -> np.ndarray:
        segment = source.get_segment(question)
        if self._last_segment_vector is None or self._last_segment_vector[0] != segment:
            if segment.rows:
                rows = source.read_rows(question)
            else:
                rows = self._encode_frames(source.read_frames(question).frames)
            vector = normalize_vectors(normalize_vectors(rows).mean(0))
            self._last_segment_vector = segment, vector
        return self._last_segment_vector[1]

    def _encode_frames(self, frames: Sequence[np.ndarray]) -> np.ndarray:
        encoder = self._image_encoder
        prepared = [encoder.prepare(frame) for frame in frames]
        starts = range(0, len(prepared), encoder.batch_rows)
        batches = [prepared[start : start + encoder.batch_rows] for start in starts]
        return np.concatenate([encoder.compute(batch)["frames"] for batch in batches])


def _require_texts_fit(tokenizer: Any, max_token_count: int, texts: Sequence[str]) -> None:
    """Truncation would drop the answer at a text's end, and make the choices identical."""
    for text in texts:
        if len(text.encode(errors="replace")) + 3 <= max_token_count:  # a token is at least a byte
            continue
        token_count = len(tokenizer(text.replace("_", " "), verbose=False)["input_ids"])
        if token_count > max_token_count:
            raise ReelqaError(
                f"the prompt {text!r:.60} is too long: it takes {token_count:,} tokens, and the "
                f"model reads {max_token_count}. Omit the question with --prompt '{{answer}}', or "
                "use a generative model"
            )
