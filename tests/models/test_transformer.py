from dataclasses import replace

import numpy as np
import pytest
import torch

from reelqa.datasets.tokens import RESERVED, Vocabulary
from reelqa.fusion import OPERATORS
from reelqa.models import DataSummary, ModelConfig, build
from reelqa.models.transformer.evidence import AnswerSimilarity, WordOverlap
from reelqa.models.transformer.layers import Standardiser
from reelqa.models.transformer.model import Transformer
from reelqa.streams.batch import AnswerClasses, CueTable, Example, InputSequence, Sequences, collate
from reelqa.streams.kinds import Stream
from reelqa.util.errors import ReelqaError

KINDS = 3
WIDTH = 8
WORDS = 40
FRAMES = {"frames": Stream("rows", WIDTH)}
OPTIONS = {"width": 16, "pair_buckets": 64, "dropout": 0.1, "row_dropout": 0.0}


def make_text_ids(*words):
    return InputSequence(np.array(words))


def make_frames(kinds, rng, times=None):
    """Rows that show one kind of thing each, far from zero as networks' features are."""
    rows = 50 + np.eye(WIDTH)[kinds] + rng.normal(0, 0.05, (len(kinds), WIDTH))
    times = np.arange(len(kinds)) if times is None else times
    return {"frames": InputSequence(rows, np.array(times, np.float32))}


def make_visual_example(task, rng):
    kind = int(rng.integers(KINDS))
    contexts = make_frames([kind] * rng.integers(1, 4), rng)
    if task != "choice":
        return Example(make_text_ids(3, 4), [], contexts, kind)
    order = rng.permutation(KINDS).tolist()
    return Example(
        make_text_ids(3, 4), [make_text_ids(10 + k) for k in order], contexts, order.index(kind)
    )


def create_model(examples, answers=None, **config):
    torch.manual_seed(0)
    config = {"streams": FRAMES, "options": OPTIONS, "vocabulary_size": WORDS, **config}
    model = build(ModelConfig(model="transformer", **config))
    model.prepare([collate(examples).to("cpu")], answers or AnswerClasses())
    return model


def train_model(examples, steps=30, **config):
    model = create_model(examples, **config)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=True)
    batch = collate(examples).to("cpu")
    for _ in range(steps):
        optimizer.zero_grad()
        model.losses(model(batch), batch).mean().backward()
        optimizer.step()
    return model


@torch.no_grad()
def run_model(model, examples):
    return model.eval()(collate(examples).to("cpu"))


def compute_accuracy(model, examples):
    scores = run_model(model, examples).scores
    answers = scores.round() if scores.ndim == 1 else scores.argmax(1)
    return np.mean(answers.numpy() == [example.target for example in examples])


@pytest.mark.parametrize("task", Transformer.tasks)
def test_learns_each_task_from_the_frames(task):
    rng = np.random.default_rng(0)
    examples = [make_visual_example(task, rng) for _ in range(64)]
    model = train_model(examples[:32], task=task, classes=KINDS if task == "word" else 0)
    assert compute_accuracy(model, examples[32:]) == 1


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.slow
def test_every_operator_learns(operator):
    """Only the operator joins a choice to the frames, so a dead one would score a third."""
    rng = np.random.default_rng(1)
    examples = [make_visual_example("choice", rng) for _ in range(64)]
    options = Transformer.default_operator(operator, OPTIONS)
    model = train_model(examples[:32], steps=40, fusion=operator, fusion_options=options)
    assert compute_accuracy(model, examples[32:]) > 0.9


@pytest.mark.parametrize("signal", ["order", "seconds"])
def test_learns_what_only_time_tells(signal):
    rng = np.random.default_rng(2)
    examples = []
    for target in [0, 1] * 32:
        if signal == "order":
            contexts = make_frames([target, 1 - target], rng)
        else:
            contexts = make_frames([0, 1], rng, times=[0, 1 + 6 * target])
        examples.append(Example(make_text_ids(3), [], contexts, target))
    model = train_model(examples[:32], steps=60, task="word", classes=2)
    assert compute_accuracy(model, examples[32:]) > 0.9


def test_finds_words_in_subtitles_that_it_never_trained_on():
    rng = np.random.default_rng(3)

    def make_spoken_example(words):
        choices = rng.choice(words, 3, replace=False).tolist()
        target = int(rng.integers(3))
        contexts = {"subtitles": make_text_ids(4, choices[target], 5)}
        return Example(
            make_text_ids(3), [make_text_ids(word) for word in choices], contexts, target
        )

    examples = [make_spoken_example(range(10, 30)) for _ in range(128)]
    model = train_model(examples, streams={"subtitles": Stream("cues")})
    assert compute_accuracy(model, [make_spoken_example(range(30, 40)) for _ in range(32)]) > 0.8


@pytest.mark.parametrize("embedded", [False, True])
@pytest.mark.parametrize("fusion", ["concat", "mlb"])
def test_neighbours_and_padding_change_nothing_and_votes_add_up(embedded, fusion):
    rng = np.random.default_rng(4)
    streams = {
        "subtitles": Stream("cues"),
        "frames": Stream("rows", 5, joint=True),
        "grid": Stream("grid", 6, cells=4),
        "regions": Stream("items", 7),
    }

    def words(count):
        ids = rng.integers(3, WORDS, count)
        return (
            InputSequence(rng.normal(size=(count + 2, 9)), words=ids)
            if embedded
            else InputSequence(ids)
        )

    def example(size):
        times = np.arange(size, dtype=np.float32)
        contexts = {
            "subtitles": words(3 * size),
            "frames": InputSequence(rng.normal(size=(size, 5)), times),
            "grid": InputSequence(rng.normal(size=(4 * size, 6)), times.repeat(4)),
            "regions": InputSequence(rng.normal(size=(size, 7))),
        }
        choices = [words(1 + index) for index in range(1 + size)]
        return Example(words(size), choices, contexts, 0, rng.normal(size=(1 + size, 5)))

    examples = [example(size) for size in (1, 4, 2)]
    config = {"embedded_text": embedded, "text_width": 9, "joint_width": 5, "fusion": fusion}
    model = train_model(examples, steps=3, streams=streams, **config)  # some layers start at zero
    together = run_model(model, examples)
    assert set(together.votes) > set(streams)
    torch.testing.assert_close(sum(together.votes.values()), together.scores)
    for scores, one in zip(together.scores, examples, strict=True):
        alone = run_model(model, [one]).scores[0]
        torch.testing.assert_close(alone, scores[: len(alone)], atol=1e-4, rtol=1e-4)


def test_similarity_picks_answers_before_any_training():
    rng = np.random.default_rng(5)
    examples = [make_visual_example("word", rng) for _ in range(32)]
    classes = AnswerClasses(joint=torch.eye(WIDTH)[:KINDS])
    streams = {"frames": replace(FRAMES["frames"], joint=True)}
    config = {"task": "word", "classes": KINDS, "joint_width": WIDTH}
    model = create_model(examples, classes, streams=streams, **config)
    assert compute_accuracy(model, examples) > 0.9


def test_similarity_ignores_a_text_that_is_close_to_every_picture():
    rows = Sequences(torch.tensor([[9.0, 1, 0], [9, 0, 1]]), np.array([1, 1]))
    similarity = AnswerSimilarity(3)
    similarity.fit([(rows, torch.eye(3))])
    assert similarity(rows, torch.eye(3)).argmax(1).tolist() == [1, 2]


def test_shared_words_of_classes_leave_out_the_reserved_ones():
    shared = WordOverlap(WORDS, classes=3, by_spelling=True)
    shared.fit(Sequences.from_arrays([np.array(ids) for ids in ([5, 2], [5, 6, 2], [1, 2])]))
    stream = Sequences.from_arrays([np.array([5, 1, 2]), np.array([6, 2])])
    assert shared(stream, None).tolist() == [[1, 0.5, 0], [0, 0.5, 0]]


def test_constant_features_stay_finite():
    standardiser = Standardiser(2)
    standardiser.fit(torch.ones(1, 2))
    assert standardiser(torch.tensor([[1.0, 2.0]])).tolist() == [[0, 1]]


@pytest.mark.parametrize("questions", [36, 151, 501, 2001, 15_001, 150_000])
def test_defaults_give_enough_updates_at_every_size(questions):
    data = DataSummary(family="", task="choice", questions=questions, clips=questions)
    training = Transformer.default_training(data)
    assert training["epochs"] * questions / training["batch_size"] > 120
    assert training["patience"] >= training["epochs"]  # the schedule must run to its end


def test_refuses_a_width_that_the_heads_do_not_divide():
    with pytest.raises(ReelqaError, match="multiple of 4, not 30"):
        build(ModelConfig(model="transformer", options={"width": 30}, vocabulary_size=WORDS))


def test_reads_a_grid_by_default_only_without_pooled_rows():
    grid = {"grid": Stream("grid", 6, cells=4), "subtitles": Stream("cues")}
    assert Transformer.default_streams(grid, {}) == ("grid", "subtitles")
    assert Transformer.default_streams(grid | FRAMES, {}) == ("subtitles", "frames")


def test_glove_vectors_keep_their_width_and_reach_the_scores():
    examples = [make_visual_example("choice", np.random.default_rng(6))]
    model = create_model(examples, glove=True)
    assert model.glove_table().shape == (WORDS, 300)
    before = run_model(model, examples).scores
    with torch.no_grad():
        model.glove_table().normal_()
    assert not torch.allclose(before, run_model(model, examples).scores)


def encode(vocabulary, sentence):
    words = vocabulary.encode_with_spellings(sentence)
    return InputSequence(words[:, 0], spellings=words[:, 1])


@pytest.mark.parametrize("embedded", [False, True])
def test_matches_a_name_that_never_occurred_in_training(embedded):
    rng = np.random.default_rng(7)
    known_names = [f"known{index}" for index in range(20)]
    vocabulary = Vocabulary([*RESERVED, "who", "came", "in", *known_names])

    def make_text(sentence):
        words = encode(vocabulary, sentence)
        if not embedded:
            return words
        return words._replace(rows=rng.normal(size=(len(words.rows), 9)), words=words.rows)

    def make_example(names):
        choices = rng.choice(names, 3, replace=False).tolist()
        target = int(rng.integers(3))
        contexts = {"subtitles": make_text(f"{choices[target]} came in")}
        return Example(make_text("who came"), [*map(make_text, choices)], contexts, target)

    examples = [make_example(known_names) for _ in range(64)]
    streams = {"subtitles": Stream("cues")}
    model = train_model(examples, streams=streams, embedded_text=embedded, text_width=9)
    new_names = ["Zofia", "Quentin", "Ngozi", "Thaddeus"]
    assert compute_accuracy(model, [make_example(new_names) for _ in range(32)]) > 0.9


def test_matches_an_open_answer_that_the_vocabulary_lacks():
    vocabulary = Vocabulary(RESERVED)
    shared = WordOverlap(len(RESERVED), classes=2, by_spelling=True)
    shared.fit(
        Sequences.from_input_sequences([encode(vocabulary, name) for name in ("Zofia", "Quentin")])
    )
    stream = Sequences.from_input_sequences([encode(vocabulary, "then quentin came")])
    assert shared(stream, None).tolist() == [[0, 1]]


def test_matching_scores_follow_the_choices_when_they_are_reordered():
    vocabulary = Vocabulary([*RESERVED, "ann", "bob", ":", "the", "cup"])
    choices = [encode(vocabulary, choice) for choice in ("the cup", "Ann", "the red hat")]
    cues = CueTable(np.array([5, 4]), np.array([[-1, -3, 1, -1], [1, -1, 3, 1]]))
    speech = encode(vocabulary, "Ann : the cup\nBob : hat")._replace(cues=cues)
    example = Example(encode(vocabulary, "who holds the cup"), choices, {"subtitles": speech}, 1)
    model = train_model([example], steps=2, streams={"subtitles": Stream("cues")})
    scores = run_model(model, [example, replace(example, choices=choices[::-1])]).scores
    torch.testing.assert_close(scores[0], scores[1].flip(0))
