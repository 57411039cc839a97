"""A judge in this process: a language or vision-language model that is shown only text."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from reelqa import accel
from reelqa.features.deferred import pretrained, torch, transformers
from reelqa.features.weights import Checkpoint, fetch_weights
from reelqa.inference.prediction_cache import append_json_lines, read_json_lines
from reelqa.util.errors import ReelqaError
from reelqa.util.files import hash_json

_COMPANIONS = (
    *("chat_template.jinja", "chat_template.json", "special_tokens_map.json", "added_tokens.json"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
)
_BATCH_TOKEN_COUNT = 4096
_SPELLINGS = {True: ("Yes", "yes", " Yes", " yes"), False: ("No", "no", " No", " no")}


class LocalJudge:
    """The verdict is the more probable of Yes and No as the reply's first token."""

    def __init__(self, model: str, cache_path: Path) -> None:
        self.name = model
        checkpoint = Checkpoint(model, parts=("tokenizer",), companions=_COMPANIONS)
        self._weights = fetch_weights(checkpoint, "--judge")
        self._directory = Path(self._weights.path)
        self._cache_path = cache_path
        self._verdicts: dict[str, bool] = {}
        for stored in read_json_lines(cache_path):
            with suppress(KeyError, TypeError):
                self._verdicts[stored["key"]] = stored["verdict"]

    def iter_verdicts(self, prompts: Sequence[str]) -> Iterator[tuple[str, bool | None]]:
        keys = {prompt: hash_json([self._weights.sha256, prompt]) for prompt in prompts}
        yield from ((p, self._verdicts[key]) for p, key in keys.items() if key in self._verdicts)
        pending = [prompt for prompt, key in keys.items() if key not in self._verdicts]
        for batch in self._iter_batches(pending):
            verdicts = dict(zip(batch, self._compute_verdicts(list(batch.values())), strict=True))
            lines = [{"key": keys[prompt], "verdict": each} for prompt, each in verdicts.items()]
            append_json_lines(self._cache_path, lines)
            self._verdicts |= {keys[prompt]: each for prompt, each in verdicts.items()}
            yield from verdicts.items()

    def _iter_batches(self, prompts: Sequence[str]) -> Iterator[dict[str, list[int]]]:
        """Yield token ids by prompt. Prompts of similar length share a batch."""
        encoded = {prompt: self._encode_prompt(prompt) for prompt in prompts}
        batch: dict[str, list[int]] = {}
        for prompt, ids in sorted(encoded.items(), key=lambda item: len(item[1])):
            if batch and len(ids) * (len(batch) + 1) > _BATCH_TOKEN_COUNT:
                yield batch
                batch = {}
            batch[prompt] = ids
        if batch:
            yield batch

    def _encode_prompt(self, prompt: str) -> list[int]:
        content = [{"type": "text", "text": prompt}] if self._has_vision else prompt
        with pretrained.suppress_transformers_logging():  # it warns if a template has no thinking
            text = self._processor.apply_chat_template(
                [{"role": "user", "content": content}],
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=False,
            )
        return self._tokenizer(text, add_special_tokens=False)["input_ids"]

    def _compute_verdicts(self, sequences: Sequence[list[int]]) -> list[bool]:
        network = self._network
        width = max(map(len, sequences))
        ids = [[0] * (width - len(each)) + each for each in sequences]
        mask = [[0] * (width - len(each)) + [1] * len(each) for each in sequences]
        with pretrained.suppress_transformers_logging():
            output = network.generate(  # unlike forward, it derives positions from the mask
                input_ids=torch.tensor(ids, device=network.device),
                attention_mask=torch.tensor(mask, device=network.device),
                max_new_tokens=1,
                do_sample=False,
                num_beams=1,
                output_logits=True,
                return_dict_in_generate=True,
            )
        logits = output.logits[0].float()
        yes, no = (logits[:, self._verdict_ids[verdict]].logsumexp(1) for verdict in (True, False))
        if (yes - no).isnan().any():
            raise ReelqaError(f"the logits of the judge {self.name} contain NaN")
        return (yes > no).tolist()

    @cached_property
    def _verdict_ids(self) -> dict[bool, list[int]]:
        ids = {}
        for verdict, spellings in _SPELLINGS.items():
            encoded = self._tokenizer(list(spellings), add_special_tokens=False)["input_ids"]
            ids[verdict] = sorted({tokens[0] for tokens in encoded if len(tokens) == 1})
        if not all(ids.values()) or set(ids[True]) & set(ids[False]):
            raise ReelqaError(f"the judge {self.name} has no tokens of their own for Yes and No")
        return ids

    @cached_property
    def _has_vision(self) -> bool:
        return "vision_config" in self._weights.read_config()

    @cached_property
    def _processor(self) -> Any:
        auto_class = transformers.AutoProcessor if self._has_vision else transformers.AutoTokenizer
        processor = pretrained.load_pretrained(auto_class, self._directory)
        if not processor.chat_template:
            raise ReelqaError(f"{self.name} has no chat template; --judge needs a chat model")
        return processor

    @property
    def _tokenizer(self) -> Any:
        return self._processor.tokenizer if self._has_vision else self._processor

    @cached_property
    def _network(self) -> Any:
        auto_class: Any = transformers.AutoModelForCausalLM
        if self._has_vision:
            auto_class = transformers.AutoModelForImageTextToText
        device = accel.default_device()
        dtype = "auto" if device.type == "cuda" else torch.float32
        return pretrained.load_model(auto_class, self._directory, dtype, device_map=device)

    def close(self) -> None:
        vars(self).pop("_network", None)
