"""A model's initial weights: random, pretrained word vectors, GloVe, or another run's."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from reelqa.datasets.tokens import RESERVED
from reelqa.features.deferred import pretrained, transformers
from reelqa.features.weights import Checkpoint, fetch_weights
from reelqa.inference.trained.inputs import GLOVE, Inputs, Lexicon
from reelqa.inference.trained.weights import load_best_weights
from reelqa.models import Model, ModelConfig, build
from reelqa.models.conformance import require_contract
from reelqa.runs.run import Run
from reelqa.store import Feature
from reelqa.streams.batch import Batch
from reelqa.streams.batching import create_shuffled_batches
from reelqa.streams.examples import Examples
from reelqa.util.errors import ReelqaError, format_truncated_list
from reelqa.util.registry import is_external

logger = logging.getLogger(__name__)

WORD_VECTOR_WIDTH = 128
_PREPARE_BATCH_SIZE = 256


def initialize_model(
    config: ModelConfig, inputs: Inputs, lexicon: Lexicon, examples: Examples
) -> Model:
    """Return the model before its first step. An outside model's contract is checked."""
    model = build(config)
    options = inputs.options
    if config.word_vector_width:
        model.word_vectors.copy_(compute_word_vectors(str(options.word_vectors), lexicon.words))
    model.prepare(_iter_batches(examples), examples.encode_answer_classes())
    if glove := inputs.get_glove():
        words = lexicon.words[len(RESERVED) :]
        inputs.require_embedded(GLOVE, glove, {word: word for word in words})
        _copy_glove(model, lexicon, glove, fill_with_mean=inputs.dataset.family == "msvd")
    if options.init_from:
        _copy_from_run(model, lexicon, Run.open(options.init_from))
    if is_external(config.model):
        require_contract(model, list(map(examples.get_example, _select_varied_lengths(examples))))
    return model


def _iter_batches(examples: Examples) -> Iterator[Batch]:
    lengths = examples.estimate_lengths()
    for indices in create_shuffled_batches(lengths, _PREPARE_BATCH_SIZE, seed=[0]):
        yield examples[indices, None].to("cpu")


def _select_varied_lengths(examples: Examples) -> list[int]:
    """Indices of examples with different lengths, which show whether padding changes scores."""
    text_lengths = [len(question.text) for question in examples.questions]
    lengths = examples.estimate_lengths()
    longest_text_index = text_lengths.index(max(text_lengths))
    return sorted({0, int(lengths.argmin()), int(lengths.argmax()), longest_text_index})


@torch.no_grad()
def compute_word_vectors(source: str, words: Sequence[str]) -> Tensor:
    """(words, WORD_VECTOR_WIDTH) unit vectors, and zeros for the reserved words.

    A word's vector is the mean of its tokens' embeddings, on the table's principal components.
    """
    weights = fetch_weights(Checkpoint(source, parts=("tokenizer",)), "--word-vectors")
    tokenizer = pretrained.load_tokenizer(Path(weights.path))
    network = pretrained.load_model(transformers.AutoModel, Path(weights.path))
    table = network.get_input_embeddings().weight
    table = table - table.mean(0)
    components = torch.linalg.eigh(table.T @ table).eigenvectors.flip(1)
    table = table @ components[:, :WORD_VECTOR_WIDTH]

    vectors = torch.zeros(len(words), WORD_VECTOR_WIDTH)
    token_ids = tokenizer(list(words), add_special_tokens=False)["input_ids"]
    for index, ids in enumerate(token_ids):
        if index >= len(RESERVED) and tokenizer.unk_token_id not in ids:
            vectors[index, : table.shape[1]] = table[ids].sum(0)
    return functional.normalize(vectors)


@torch.no_grad()
def _copy_glove(model: Model, lexicon: Lexicon, glove: Feature, fill_with_mean: bool) -> None:
    """Words that GloVe lacks stay random, or take the mean of the others."""
    table = model.glove_table()
    words = list(enumerate(lexicon.words))[len(RESERVED) :]
    vectors_by_index = {
        index: glove.values(word) for index, word in words if glove.get_row_count(word)
    }
    if not vectors_by_index:
        raise ReelqaError(f"{glove.directory} has a vector for none of the {len(words):,} words")
    vectors = torch.from_numpy(np.concatenate(list(vectors_by_index.values()))).float()
    if fill_with_mean:
        table[len(RESERVED) :] = vectors.mean(0)
    table[list(vectors_by_index)] = vectors
    logger.info(f"GloVe has {len(vectors_by_index):,} of the {len(words):,} words")


@torch.no_grad()
def _copy_from_run(model: Model, lexicon: Lexicon, source: Run) -> None:
    """Rows of the embedding and of an open-ended head are matched by word, not by index."""
    if source.record.is_fine_tuned:
        raise ReelqaError(f"--init-from {source.path} holds an adapter, which fits only its model")
    source_weights = load_best_weights(source)
    weights = {
        name: tensor
        for name, tensor in model.state_dict().items()
        if name not in model.prepared_tables
    }
    source_lexicon = Lexicon(**source.read_json("lexicon"))
    row_names = dict.fromkeys(model.word_tables, (source_lexicon.words, lexicon.words))
    if source_lexicon.answers or lexicon.answers:
        row_names |= dict.fromkeys(model.class_tables, (source_lexicon.answers, lexicon.answers))

    def has_matching_shape(name: str) -> bool:
        first_axis = 1 if name in row_names else 0
        return (
            name in source_weights
            and source_weights[name].shape[first_axis:] == weights[name].shape[first_axis:]
        )

    if mismatched := [name for name in weights if not has_matching_shape(name)]:
        raise ReelqaError(
            f"the weights of {source.path} do not fit this model at "
            f"{format_truncated_list(mismatched, 3)}; use the same model, fusion, streams, text "
            "and widths"
        )
    for name, tensor in weights.items():
        if name in row_names:
            old_names, new_names = row_names[name]
            old_rows = {
                word: row for row, word in enumerate(old_names[: len(source_weights[name])])
            }
            source_rows = {
                row: old_rows[word]
                for row, word in enumerate(new_names[: len(tensor)])
                if word in old_rows
            }
            tensor[list(source_rows)] = source_weights[name][list(source_rows.values())]
        else:
            tensor.copy_(source_weights[name])
