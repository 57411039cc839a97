"""Transcribe audio into timed sentences with Whisper, rejecting hallucinations.

Whisper produces fluent text for any audio, so its output must pass several thresholds. Its
timestamps include the pause before a sentence, so tokens are aligned by cross-attention instead.
"""

import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from reelqa import accel
from reelqa.decode.sound import SAMPLE_RATE, Sound
from reelqa.features import pretrained
from reelqa.features.hub import get_checkpoint_name
from reelqa.features.voice_activity import STEP_SECONDS, detect_audible_steps, detect_modulation
from reelqa.util.cue_text import Cue
from reelqa.util.errors import ReelqaError

_ATTENTION = "sdpa"
_MAX_NEW_TOKENS = 440
# A decoding loop is both faster than speech and compressible; real repetition is only the latter.
_MAX_TOKENS_PER_SECOND = 10
_MAX_COMPRESSION_RATIO = 2.4
_SENTENCE_ENDS = tuple(".?!\N{IDEOGRAPHIC FULL STOP}\N{FULLWIDTH QUESTION MARK}")
_PAUSE_SECONDS = 1.5
_MAX_CUE_SECONDS = 10
_LEAD_SECONDS = 0.2  # attention peaks in the middle of a word
_TRAIL_SECONDS = 0.3
_MIN_REMAINDER_SECONDS = 0.7


class Thresholds(NamedTuple):
    no_speech_threshold: float
    """The maximum probability of Whisper's no-speech token."""
    language_threshold: float
    """The minimum total probability of the top two languages, which is low for noise and music."""
    confidence_threshold: float
    """The minimum mean log probability of a sentence's tokens."""


class _Token(NamedTuple):
    id: int
    seconds: float
    log_probability: float


class Recogniser:
    def __init__(self, directory: Path, language: str | None, thresholds: Thresholds) -> None:
        self.device = accel.default_device()
        self.thresholds = thresholds
        dtype = torch.float16 if self.device.type == "cuda" else torch.float32
        model_class = transformers.WhisperForConditionalGeneration
        network = pretrained.load_model(
            model_class, directory, dtype, attn_implementation=_ATTENTION
        )
        self.network = network.to(self.device)
        self.tokenizer = pretrained.load_tokenizer(directory)
        self.spectrogram = pretrained.load_pretrained(transformers.AutoFeatureExtractor, directory)
        self.config = network.generation_config
        name = get_checkpoint_name(directory)
        if not hasattr(self.config, "no_timestamps_token_id"):
            raise ReelqaError(f"{name} lacks Whisper's generation_config.json")
        self.languages: dict[str, int] = getattr(self.config, "lang_to_id", None) or {}
        self.language = self._get_language_token(language, name) if language else None

    def _get_language_token(self, language: str, model_name: str) -> str | None:
        token = f"<|{TO_LANGUAGE_CODE.get(language.lower(), language.lower())}|>"
        if token in self.languages:
            return token
        if not self.languages and token == "<|en|>":
            return None
        supported = ", ".join(sorted(name.strip("<|>") for name in self.languages)) or "en"
        raise ReelqaError(f"{model_name} has no language {language!r}; it supports {supported}")

    @torch.inference_mode()
    def transcribe(self, sound: Sound) -> list[Cue]:
        """Transcribe up to 30 s. Whisper may stop at a pause, so any remainder is decoded again."""
        cues: list[Cue] = []
        min_step_count = _MIN_REMAINDER_SECONDS / STEP_SECONDS
        is_audible = detect_audible_steps(sound.samples)
        remainder = sound
        while new_cues := self._transcribe_once(remainder):
            cues += new_cues
            offset_seconds = new_cues[-1].end_seconds + _LEAD_SECONDS - sound.start_seconds
            if is_audible[round(offset_seconds / STEP_SECONDS) :].sum() < min_step_count:
                break
            samples = sound.samples[round(offset_seconds * SAMPLE_RATE) :]
            remainder = Sound(sound.start_seconds + offset_seconds, samples)
        return cues

    def _transcribe_once(self, sound: Sound) -> list[Cue]:
        is_audible = detect_audible_steps(sound.samples) & detect_modulation(sound.samples)
        if not is_audible.any():
            return []
        inputs = self.spectrogram(sound.samples, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        features = inputs["input_features"].to(self.device, self.network.dtype)
        encoded = self.network.get_encoder()(features)
        seconds = len(sound.samples) / SAMPLE_RATE
        prompt = self._build_prompt(encoded)
        ids = self._generate_tokens(encoded, prompt, seconds) if prompt else []
        if not ids:
            return []
        cues = []
        tokens = self._align_tokens(encoded, prompt, ids, len(is_audible))
        for sentence in self._split_sentences(tokens):
            start = max(0, sentence[0].seconds - _LEAD_SECONDS)
            end = min(sentence[-1].seconds + _TRAIL_SECONDS, seconds)
            confidence = np.mean([token.log_probability for token in sentence])
            has_speech = is_audible[int(start / STEP_SECONDS) : int(end / STEP_SECONDS)].any()
            text = self._decode_text([token.id for token in sentence])
            is_confident = confidence >= self.thresholds.confidence_threshold
            if has_speech and is_confident and _has_words(text):
                start, end = (round(sound.start_seconds + edge, 2) for edge in (start, end))
                cues.append(Cue(start, end, text))
        return cues

    def _build_prompt(self, encoded: Any) -> list[int]:
        """Return the transcription prompt, or an empty list if the audio is not speech."""
        start = self.config.decoder_start_token_id
        no_timestamps = self.config.no_timestamps_token_id
        no_speech = no_timestamps - 1
        first = torch.tensor([[start]], device=self.device)
        logits = self.network(encoder_outputs=encoded, decoder_input_ids=first).logits
        probabilities = logits[0, 0].float().softmax(0).cpu()
        if probabilities[no_speech] > self.thresholds.no_speech_threshold:
            return []
        if not self.languages:
            return [start, no_timestamps]
        ids = torch.tensor(list(self.languages.values()))
        top_languages = (probabilities[ids] / probabilities[ids].sum()).topk(2)
        if top_languages.values.sum() < self.thresholds.language_threshold:
            return []
        language = self.languages[self.language] if self.language else ids[top_languages.indices[0]]
        return [start, int(language), self.config.task_to_id["transcribe"], no_timestamps]

    def _generate_tokens(self, encoded: Any, prompt: Sequence[int], seconds: float) -> list[int]:
        """Decode greedily. If that loops, decode again with repeated 4-grams blocked."""
        for ngram_size in (0, 4):
            with pretrained.suppress_transformers_logging():
                # Whisper's `generate` override would encode the audio again.
                sequences = transformers.GenerationMixin.generate(
                    self.network,
                    encoder_outputs=encoded,
                    decoder_input_ids=torch.tensor([prompt], device=self.device),
                    max_new_tokens=_MAX_NEW_TOKENS,
                    no_repeat_ngram_size=ngram_size,
                    do_sample=False,
                    num_beams=1,
                )
            generated = sequences[0][len(prompt) :].tolist()
            ids = [token for token in generated if token < self.tokenizer.eos_token_id]
            text = self._decode_text(ids).encode()
            is_repetitive = len(text) > _MAX_COMPRESSION_RATIO * len(zlib.compress(text))
            if not (is_repetitive and len(ids) > _MAX_TOKENS_PER_SECOND * seconds):
                break
        return ids

    def _align_tokens(
        self, encoded: Any, prompt: Sequence[int], ids: Sequence[int], step_count: int
    ) -> list[_Token]:
        """Compute each token's time and log probability with a teacher-forced pass."""
        decoder_ids = torch.tensor([[*prompt, *ids[:-1]]], device=self.device)
        self.network.set_attn_implementation("eager")  # the only one that returns weights
        try:
            output = self.network(
                encoder_outputs=encoded, decoder_input_ids=decoder_ids, output_attentions=True
            )
        finally:
            self.network.set_attn_implementation(_ATTENTION)
        positions = slice(len(prompt) - 1, None)
        log_probabilities = output.logits[0, positions].float().log_softmax(1)
        token_scores = log_probabilities[range(len(ids)), ids].tolist()
        attention = self._select_alignment_heads(output.cross_attentions)[:, positions, :step_count]
        token_steps = _find_monotonic_alignment(attention.float().mean(0).cpu().numpy())
        return list(map(_Token, ids, (token_steps * STEP_SECONDS).tolist(), token_scores))

    def _select_alignment_heads(self, layers: Sequence[Tensor]) -> Tensor:
        """Return (heads, tokens, steps) for the alignment heads, by default the upper layers'."""
        if heads := getattr(self.config, "alignment_heads", None):
            return torch.stack([layers[layer][0, head] for layer, head in heads])
        return torch.cat([layer[0] for layer in layers[len(layers) // 2 :]])

    def _split_sentences(self, tokens: Sequence[_Token]) -> Iterator[list[_Token]]:
        sentence: list[_Token] = []
        for token in tokens:
            token_text = self.tokenizer.decode([token.id], clean_up_tokenization_spaces=False)
            if sentence and not _has_words(token_text):  # punctuation has no duration
                token = token._replace(seconds=sentence[-1].seconds)
            if sentence and self._is_break(sentence, token, token_text):
                yield sentence
                sentence = []
            sentence.append(token)
        yield sentence

    def _is_break(self, sentence: Sequence[_Token], token: _Token, token_text: str) -> bool:
        prefix = self._decode_text([previous.id for previous in sentence])
        starts_word = token_text.startswith(" ") or prefix.endswith(_SENTENCE_ENDS[3:])
        follows_pause = token.seconds - sentence[-1].seconds > _PAUSE_SECONDS
        is_too_long = token.seconds - sentence[0].seconds > _MAX_CUE_SECONDS
        return starts_word and (prefix.endswith(_SENTENCE_ENDS) or follows_pause or is_too_long)

    def _decode_text(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip()


def _has_words(text: str) -> bool:
    is_part_of_a_character = "\N{REPLACEMENT CHARACTER}" in text
    return is_part_of_a_character or any(character.isalnum() for character in text)


def _find_monotonic_alignment(attention: np.ndarray) -> np.ndarray:
    """Return the monotonic step of each token that maximises the summed (tokens, steps) weight."""
    totals = attention.copy()
    for token in range(1, len(totals)):
        totals[token] += np.maximum.accumulate(totals[token - 1])
    token_steps = np.zeros(len(totals), int)
    last_step = totals.shape[1] - 1
    for token in reversed(range(len(totals))):
        last_step = token_steps[token] = totals[token, : last_step + 1].argmax()
    return token_steps
