"""Download the rows of later batches from a remote store while the model runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from reelqa.store import Feature, text_key
from reelqa.store.block_cache import Block, read_ahead
from reelqa.streams.examples import BatchKey, Examples

_MAX_BATCH_COUNT = 32


@dataclass(frozen=True)
class ReadAheadSampler:
    """Yields each of `keys` once its rows are cached. For a local store it only yields them."""

    examples: Examples
    keys: Sequence[BatchKey]

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[BatchKey]:
        examples = self.examples
        features = [*examples.contexts.features.values(), examples.text.tokens, examples.joint]
        for feature in features:
            if feature and feature.cache:
                block_count = feature.cache.read_ahead_block_count
                return read_ahead(self.keys, self._list_blocks, block_count, _MAX_BATCH_COUNT)
        return iter(self.keys)

    def _list_blocks(self, key: BatchKey) -> Iterator[Block]:
        examples = self.examples
        contexts = examples.contexts
        for index in key[0]:
            question = examples.questions[index]
            for name, feature in contexts.features.items():
                if name in examples.ranges:
                    rows = examples.ranges[name][index]
                    yield from feature.list_blocks(rows.clip, rows.start, rows.stop)
                elif clip := contexts.find_stored_clip_name(name, question):
                    yield from feature.list_blocks(clip)
            if examples.text.tokens:
                for text in contexts.iterate_texts([question]):
                    yield from _list_text_blocks(examples.text.tokens, text)
            if examples.joint:
                for choice in question.choices:
                    yield from _list_text_blocks(examples.joint, choice)


def _list_text_blocks(feature: Feature, text: str) -> list[Block]:
    key = text_key(text)
    return feature.list_blocks(key) if key in feature else []
