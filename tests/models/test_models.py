from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from reelqa import accel, fusion
from reelqa.inference.trained.distributed import DistributedContext
from reelqa.models import ModelConfig, build
from reelqa.streams.batch import Batch, Sequences
from reelqa.streams.kinds import Stream
from tests import goldens
from tests.accel.switch import force_fast_paths

TVQA_STREAMS = ("subtitles", "concepts", "frames")


def to_ragged(padded, lengths):
    padded, lengths = padded.flatten(0, lengths.ndim - 1), lengths.flatten()
    rows = torch.cat([row[:length] for row, length in zip(padded, lengths, strict=True)])
    return Sequences(rows, lengths.numpy())


def get_golden_options(name):
    if name not in fusion.OPERATORS:
        return {}
    return fusion.paper_options(name, 40 if "block" in name else 24)


def create_streams(names, widths):
    """Streams of vectors for the names that have a width, and of text for the others."""
    return {n: Stream("rows", widths[n]) if n in widths else Stream("cues") for n in names}


def assert_golden(golden, **actual):
    for key, value in actual.items():
        assert_close(value, golden[key], atol=1e-9, rtol=0, msg=lambda m, key=key: f"{key}: {m}")


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize(
    ("file", "case"),
    [
        (f, c)
        for f in ("tvqa_concat", "tvqa_noq", "tvqa_blp", "dual_stream")
        for c in goldens.list_cases(f)
    ],
)
def test_matching_models_reproduce_the_originals(file, case):
    golden = goldens.read(file, case)
    dual = file == "dual_stream"
    name = case or {"tvqa_concat": "concat", "tvqa_noq": "no-question"}[file]
    letters = {s: c for s, c in zip(TVQA_STREAMS, "SVI", strict=True) if c in golden}
    config = ModelConfig(
        model="dual-stream" if dual else "tvqa",
        fusion=name,
        fusion_options=get_golden_options(name),
        streams=create_streams(letters, {"frames": 7}),
        vocabulary_size=17,
        text_width=5,
        options={"width": 8, "stream_width": 3},
    )
    model = goldens.fill_model(build(config), golden).eval()
    golden["I"].requires_grad_()
    question, choices, *contexts = (
        to_ragged(golden[key], golden[f"{key}_len"])
        for key in ("question", "answers", *letters.values())
    )
    batch = Batch(question, choices, dict(zip(letters, contexts, strict=True)), golden["label"])
    result = model(batch)
    (loss := model.losses(result, batch).sum()).backward()
    gradients = {"grad_embedding": model.embedding.weight.grad, "grad_I": golden["I"].grad}
    assert_golden(golden, logits=result.scores, loss=loss, **gradients)
    assert_golden(
        golden, **{f"logits_{letters[stream]}": vote for stream, vote in result.votes.items()}
    )
    assert len(result.votes) == (0 if dual else 3)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("kind", ["choice", "open", "count", "blp"])
def test_hme_reproduces_the_original(kind):
    golden = goldens.read(f"hme_{kind}")
    name = "mcb" if kind == "blp" else "concat"
    config = ModelConfig(
        model="hme",
        fusion=name,
        fusion_options=get_golden_options(name),
        streams={"frames": Stream("rows", 7), "motion": Stream("rows", 9)},
        task=kind if kind in ("choice", "count") else "word",
        classes=8 if kind in ("open", "blp") else 0,
        vocabulary_size=17,
        text_width=5,
        options={"width": 6, "slots": 4},
    )
    model = goldens.fill_model(build(config), golden).eval()
    tokens, lengths, choices = golden["tokens"], golden["L"], None
    if kind == "choice":
        question_lengths = golden["question_len"]
        tails = torch.stack(
            [row.roll(-int(n), 1) for row, n in zip(tokens, question_lengths, strict=True)]
        )
        choices, tokens, lengths = (
            to_ragged(tails, lengths - question_lengths[:, None]),
            tokens[:, 0],
            question_lengths,
        )
    video = {"frames": golden["a"].requires_grad_(), "motion": golden["m"]}
    contexts = {stream: to_ragged(rows, golden["T"]) for stream, rows in video.items()}
    label = golden["label"].clamp_min(1) if kind == "count" else golden["label"]  # as the task does
    batch = Batch(to_ragged(tokens, lengths), choices, contexts, label)
    result = model(batch)
    (loss := model.losses(result, batch).mean()).backward()
    gradients = {"grad_embedding": model.embedding.weight.grad, "grad_a": golden["a"].grad}
    assert_golden(golden, out=result.scores, loss=loss, **gradients)


def test_parameter_counts_of_the_tvqa_model():
    streams = create_streams(TVQA_STREAMS, {"frames": 2048})
    model = build(ModelConfig(model="tvqa", streams=streams, embedded_text=True))
    parts = model.encoder, model.scorers["frames"], model.project["frames"], model
    counts = [sum(p.numel() for p in part.parameters()) for part in parts]
    assert counts == [542_400, 4_325_401, 614_700, 542_400 + 3 * 4_325_401 + 614_700]


VARIANTS = [
    *[("tvqa", name, (*TVQA_STREAMS, "regions")) for name in ("concat", "no-question", "dcca")],
    *[("tvqa", name, ("frames",)) for name in fusion.OPERATORS],
    *[("dual-stream", name, ("subtitles", "frames")) for name in ("concat", "block")],
    *[("hme", name, ("frames", "motion")) for name in ("concat", "mfh")],
    ("hme", "concat", ("frames",)),
]


def build_random_model(model, name, streams, width=8, blind=False):
    torch.manual_seed(0)
    widths = {s: 9 for s in streams if s not in ("subtitles", "concepts") and not blind}
    config = ModelConfig(
        model=model,
        fusion=name,
        fusion_options=get_golden_options(name),
        streams={} if blind else create_streams(streams, widths),
        withheld=streams if blind else (),
        vocabulary_size=30,
        text_width=6,
        options={"width": width, **({"slots": 3} if model == "hme" else {})},
    )
    return build(config).eval()


def create_random_questions(config, count, seed):
    rng, questions = np.random.default_rng(seed), []

    def create_text():
        return rng.integers(30, size=rng.integers(1, 9))

    for _ in range(count):
        steps = rng.integers(1, 12)
        contexts = {
            name: create_text() if stream.is_text else rng.normal(size=(steps, 9))
            for name, stream in config.streams.items()
        }
        questions.append((create_text(), [create_text() for _ in range(4)], contexts))
    return questions


def collate(questions):
    texts, choices, contexts = zip(*questions, strict=True)
    streams = {
        stream: Sequences.from_arrays([c[stream] for c in contexts]) for stream in contexts[0]
    }
    flat = Sequences.from_arrays([choice for row in choices for choice in row])
    return Batch(Sequences.from_arrays(texts), flat, streams, torch.arange(len(texts)) % 4)


@pytest.mark.parametrize("blind", [False, True])
@pytest.mark.parametrize(("model", "name", "streams"), VARIANTS)
def test_scores_do_not_depend_on_the_batch(model, name, streams, blind):
    network = build_random_model(model, name, streams, blind=blind).double()
    for seed in range(2):
        questions = create_random_questions(network.config, 5, seed)
        alone = torch.cat([network(collate([question])).scores for question in questions])
        assert_close(network(collate(questions)).scores, alone, atol=1e-10, rtol=0)
        assert_close(network(collate(questions[::-1])).scores.flip(0), alone, atol=1e-10, rtol=0)


def compute_scores_and_gradients(network, batch, context=nullcontext):
    with context():
        result = network(batch)
    gradients = torch.autograd.grad(network.losses(result, batch).sum(), list(network.parameters()))
    return [x.float().cpu() for x in (result.scores, *gradients)]


@pytest.mark.parametrize("variant", [VARIANTS[0], VARIANTS[-4], VARIANTS[-3]])
def test_fast_path_gradients_equal_plain_torch(variant):
    with force_fast_paths():
        network = build_random_model(*variant, width=16)
        batch = collate(create_random_questions(network.config, 6, 0)).to("cpu")
        actual = compute_scores_and_gradients(network, batch)
    with accel.no_fast_paths():
        assert_close(actual, compute_scores_and_gradients(network, batch), atol=1e-4, rtol=1e-3)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_mixed_precision_stays_close(variant, device):
    network = build_random_model(*variant)
    batch = collate(create_random_questions(network.config, 4, 0))
    expected = network(batch.to("cpu")).scores
    actual = compute_scores_and_gradients(
        network.to(device), batch.to(device), lambda: torch.autocast(device, torch.bfloat16)
    )
    assert_close(actual[0], expected, atol=0.05, rtol=0.05)
    assert all(gradient.isfinite().all() for gradient in actual)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", [VARIANTS[0], VARIANTS[-4], VARIANTS[-3]])
def test_the_default_precision_on_a_gpu_loses_no_gradient(variant):
    devices, network = DistributedContext("auto"), build_random_model(*variant, width=256)
    batch = collate(create_random_questions(network.config, 32, 0))
    expected = compute_scores_and_gradients(network, batch.to("cpu"))[1:]
    network, batch, scaler = (
        network.to(devices.device),
        batch.to(devices.device),
        devices.create_loss_scaler(),
    )
    with devices.autocast():
        result = network(batch)
    scaler.scale(network.losses(result, batch).mean()).backward()
    for (name, parameter), expected_gradient in zip(
        network.named_parameters(), expected, strict=True
    ):
        actual = parameter.grad.cpu() * len(batch) / scaler.get_scale()
        if "weight" in name:  # some biases cancel out of the loss, leaving only rounding
            # bf16 rounding gives a relative error of up to 0.4 on very small gradients,
            # and a lost gradient gives 1.0.
            assert (actual - expected_gradient).norm() <= 0.6 * expected_gradient.norm(), name
