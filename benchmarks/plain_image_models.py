"""The image models' formulas, transcribed directly, on the weights of one of our models."""

import torch
from torch import nn
from torch.nn import functional


def compute_mcb(join, x, y):
    size = join.width
    spectra = []
    for sketch, v in zip(join.operator.sketches, (x, y), strict=True):
        sketched = v.new_zeros(*v.shape[:-1], size).index_add(-1, sketch.buckets, v * sketch.signs)
        spectra.append(torch.fft.rfft(sketched))
    z = torch.fft.irfft(spectra[0] * spectra[1], size)
    return functional.normalize(z.relu().sqrt() - (-z).relu().sqrt(), dim=-1)


def apply_linear(layer, x):
    return functional.linear(x, layer.weight, layer.bias)


def encode_text(model, reader, text, embedding, dropout):
    words = embedding(text.rows).tanh()
    words = words if model.glove is None else torch.cat([words, model.glove[text.rows]], 1)
    x = nn.utils.rnn.pad_sequence(list(words.split(text.lengths.tolist())))
    last = []
    for layer in reader.layers:
        x = functional.dropout(nn.LSTM.forward(layer, x)[0], dropout, model.training)
        last.append(x[text.lengths - 1, range(len(text.lengths))])
    return torch.cat(last, 1)


def score_items(ranker, query, items, dropout):
    fused = compute_mcb(ranker.join, query[:, None].repeat(1, items.shape[1], 1), items)
    return apply_linear(
        ranker.score,
        apply_linear(ranker.hidden, functional.dropout(fused, dropout, ranker.training)).relu(),
    )


def score_answers(model, batch):
    q = encode_text(model, model.reader, batch.question, model.embedding, 0.3)
    cells = batch.contexts[model.stream].rows.unflatten(0, (len(q), -1))
    if model.attention:
        alpha = score_items(model.attention, q, cells, 0.1).softmax(1)
        cells = torch.einsum("big,bid->bgd", alpha, cells)
    j = compute_mcb(model.join, q, cells.flatten(1))
    if batch.choices is None:
        return apply_linear(model.out, functional.dropout(j, 0.1, model.training))
    c = encode_text(model, model.choice_reader, batch.choices, model.choice_embedding, 0.3)
    return score_items(
        model.choose, apply_linear(model.out, j).relu(), c.unflatten(0, (len(q), -1)), 0.1
    )[..., 0]


def score_regions(model, batch):
    """One phrase's scores."""
    p = functional.normalize(encode_text(model, model.reader, batch.question, model.embedding, 0))
    w = functional.normalize(apply_linear(model.project, batch.contexts["regions"].rows))
    return score_items(model.rank, p, w[None], 0)[..., 0]
