import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import reelqa
from reelqa import ReelqaError, open_store
from reelqa.cli import main
from reelqa.datasets import load
from reelqa.datasets.subtitles import Subtitles
from reelqa.extract import ExtractOptions, TextOptions, extract
from reelqa.extract.from_metadata import load_recorded_specs
from reelqa.extract.pipeline import Pipeline
from reelqa.inference.trained.inputs import Inputs, Lexicon
from reelqa.inference.trained.weights import load_model
from reelqa.runs.run import Run
from reelqa.store import Layout, PartWriter, cue_rows, write_feature
from reelqa.train import TrainOptions, evaluate, train
from reelqa.workflows.ask import asking
from reelqa.workflows.synthetic import write_dataset
from tests.support import INPUTS

SMALL_BERT = "distilbert/distilbert-base-uncased"


@pytest.fixture(scope="module")
def real(tmp_path_factory, checkpoints):
    """Two real video files through the default recipe's networks, with formula weights."""
    write_dataset(directory := tmp_path_factory.mktemp("real"), {"train": 1, "val": 1})
    (glove := directory / "glove.txt").write_text("red 1 2\nlost 3 4\n")
    weights = {"frames_weights": checkpoints.resnet101, "motion_weights": checkpoints.c3d}
    weights |= {"regions_weights": checkpoints.frcnn, "regions_labels": checkpoints.labels}
    options = ExtractOptions(
        fps=0.4, regions_short_side=32, workers=0, **{k: str(v) for k, v in weights.items()}
    )
    text = TextOptions(glove_weights=str(glove), bert_weights=SMALL_BERT)
    pipeline = Pipeline(["tvqa"], directory / "annotations", directory / "store", options, text)
    pipeline.check_text()
    pipeline.extract_clips(directory / "clips")
    pipeline.embed_text()
    assert not pipeline.failed
    return TrainOptions(
        dataset="tvqa",
        annotations=directory / "annotations",
        store=directory / "store",
        width=8,
        epochs=1,
    )


@torch.no_grad()
def score_from_store(run, index, span=None):
    inputs = Inputs(run.options)
    loaded = inputs.load_split("val")
    question = loaded.questions[index]
    loaded.questions[index] = question = replace(question, span=span or question.span)
    examples = inputs.build_examples(loaded, Lexicon(**run.read_json("lexicon")))
    return question, load_model(run)(examples[[index], None].to("cpu"))


@pytest.mark.parametrize(
    ("model", "streams", "text", "span"),
    [
        ("tvqa", ("S", "V", "I", "R"), "bert", None),
        ("dual-stream", (), "glove", (12, 50)),
        ("hme", (), "glove", None),
    ],
)
def test_ask_gives_the_scores_that_the_store_gives(model, streams, text, span, real, tmp_path):
    run = train(replace(real, model=model, streams=streams, text=text), tmp_path / "run")
    question, expected = score_from_store(run, 9, span)

    moved, clip = (
        shutil.move(run.path, tmp_path / "moved"),
        real.store.parent / f"clips/{question.clip}.mp4",
    )
    cues = Subtitles(real.annotations).source_path / f"{question.clip}.srt"
    answer = reelqa.ask(
        moved, clip, question.text, question.choices, span=question.span, subtitles=cues
    )
    assert answer.scores == pytest.approx(expected.scores[0].tolist(), abs=1e-4)
    assert list(answer.votes) == list(expected.votes)
    if not span:
        assert answer.answer == question.choices[evaluate(moved).predictions[question.id]]
    with pytest.raises(ReelqaError, match="made the frames"):
        reelqa.ask(moved, clip, "?", "ab", subtitles=cues, weights={"frames": str(cues)})
    assert Run.open(moved).record.features["frames"]["provenance"]["recipe"] == "tvqa"


def test_ask_takes_seconds_where_the_dataset_counts_rows(real, tmp_path):
    for name, clip in (("1_D", "train_clip_000"), ("2_D", "val_clip_000")):
        shutil.copy(real.store.parent / f"clips/{clip}.mp4", tmp_path / f"{name}.mp4")
    weights = open_store(real.store)["frames"].record["provenance"]["weights"]["source"]
    options = ExtractOptions(fps=0.4, features=("frames",), frames_weights=weights, workers=0)
    extract(sorted(tmp_path.glob("*.mp4")), tmp_path / "store", options)
    (tmp_path / "data_split.json").write_text('[[["1_D"], ["2_D"], []]]')
    (tmp_path / "qa.csv").write_text(
        "video,cam,start,end,question,a1,a2,a3,a4,a5,label\n"
        + "".join(f"{video},D,1,3,what,a,b,c,d,e,0\n" for video in (1, 2))
    )
    paths = {"annotations": tmp_path, "store": tmp_path / "store"}
    run = train(replace(real, dataset="egovqa", **paths), tmp_path / "run")
    expected = score_from_store(run, 0)[1].scores[0].tolist()

    def get_scores(span):
        return reelqa.ask(run.path, tmp_path / "2_D.mp4", "what", "abcde", span=span).scores

    # An untuned network's rows differ from the store's by one float16 rounding.
    tolerance = 2e-5
    assert get_scores((2.6, 7.6)) == pytest.approx(expected, abs=tolerance)  # rows are 2.5 s apart
    assert get_scores((1, 3)) != pytest.approx(expected, abs=tolerance)


def test_ask_tags_speakers_as_tvqa_does(tmp_path):
    write_dataset(tmp_path, {"train": 1, "val": 1})
    annotations = tmp_path / "annotations"
    options = TrainOptions(
        dataset="tvqa", annotations=annotations, streams=("S",), text="learned", width=8, epochs=1
    )
    run = train(options, tmp_path / "run")
    question, expected = score_from_store(run, 0, (0, 5))
    subtitles = shutil.copy(annotations / f"tvqa_subtitles/{question.clip}.srt", tmp_path)
    shutil.rmtree(annotations)
    clip = tmp_path / f"clips/{question.clip}.mp4"
    answer = reelqa.ask(
        run.path, clip, question.text, question.choices, span=(0, 5), subtitles=subtitles
    )
    assert answer.scores == pytest.approx(expected.scores[0].tolist(), abs=1e-6)


def test_ask_refuses_a_span_that_the_run_would_ignore(tiny, tmp_path):
    run = train(replace(tiny, no_timestamps=True, streams=("frames",)), tmp_path / "run")
    with pytest.raises(ReelqaError, match="--span"):
        reelqa.ask(run.path, tmp_path / "clip.mp4", "?", "ab", span=(0, 1))


@pytest.fixture(scope="module")
def spoken(real, tmp_path_factory):
    """A run that reads only subtitles, a clip, and that clip's subtitle file."""
    options = replace(real, streams=("S",), text="glove")
    run = train(options, tmp_path_factory.mktemp("spoken") / "run")
    cues = Subtitles(real.annotations).source_path / "val_clip_000.srt"
    return run.path, real.store.parent / "clips/val_clip_000.mp4", cues


def test_a_span_wholly_outside_the_clip_is_an_error(spoken):
    run, clip, cues = spoken
    with pytest.raises(ReelqaError, match="100 to 200"):
        reelqa.ask(run, clip, "what", "ab", span=(100, 200), subtitles=cues)


def test_questions_from_a_file_or_typed_get_the_answers_of_single_calls(
    spoken, tmp_path, capsys, monkeypatch
):
    run, clip, cues = spoken
    expected = [
        reelqa.ask(run, clip, "what was lost", ["red", "a key"], subtitles=cues).scores,
        reelqa.ask(run, clip, "café", ["x", "red", "lost"], subtitles=cues).scores,
    ]
    lines = "what was lost\r\n\r\ncafé | x | red | lost\r\n"
    (tmp_path / "asked.txt").write_text(lines, "utf-16")
    (tmp_path / "cues.srt").write_text(cues.read_text(), "utf-16")
    command = ["ask", str(run), str(clip), "--json", "--choices", "red", "a key"]
    command += ["--subtitles", str(tmp_path / "cues.srt"), "--encoding", "utf-16"]

    def read_printed_scores():
        return [json.loads(line)["scores"] for line in capsys.readouterr().out.splitlines()]

    assert main([*command, "--questions", str(tmp_path / "asked.txt")]) == 0
    assert read_printed_scores() == expected
    monkeypatch.setattr("sys.stdin", io.StringIO(f"a typo | one choice\n{lines}"))
    assert main(command) == 1
    assert read_printed_scores() == expected


def test_subtitles_can_replace_a_transcript(tiny, tmp_path):
    questions = [q for split in ("train", "val") for q in load("tvqa", tiny.annotations, split)]
    with (
        write_feature(tiny.store, "transcript", {}) as writer,
        PartWriter(writer.destination(Layout.cues(), {})) as part,
    ):
        for clip in {question.clip for question in questions}:
            part.append(cue_rows([(0, 1, questions[0].text)]))
            part.commit(clip)
    options = replace(tiny, streams=("transcript",), text="learned", no_timestamps=True)
    run = train(options, tmp_path / "run")
    question, expected = score_from_store(run, 0)

    def get_scores(line):
        (cues := tmp_path / "cues.srt").write_text(f"1\n00:00:00,000 --> 00:00:01,000\n{line}\n")
        clip = INPUTS / "good/whole_seconds.mp4"
        return reelqa.ask(run.path, clip, question.text, question.choices, subtitles=cues).scores

    assert get_scores(questions[0].text) == pytest.approx(expected.scores[0].tolist(), abs=1e-6)
    assert get_scores("other words") != pytest.approx(expected.scores[0].tolist(), abs=1e-6)


def test_out_never_replaces_the_image_that_was_asked_about(spoken, tmp_path):
    Image.new("RGB", (8, 8)).save(image := tmp_path / "photo.png")
    before = image.read_bytes()
    assert main(["ask", str(spoken[0]), str(image), "what", "--out", str(image)]) == 2
    assert image.read_bytes() == before


def test_features_of_one_network_at_two_rates_are_computed_separately(real):
    records = {name: open_store(real.store)[name].record for name in ("regions", "concepts")}
    assert len(load_recorded_specs(records, {})) == 1
    records["regions"]["settings"]["sampling"]["fps"] = 0.1
    assert len(load_recorded_specs(records, {})) == 2


def test_one_timeline_and_its_contact_sheet(real, tmp_path, capsys):
    store, clip = open_store(real.store), "val_clip_000"
    assert store.features() == ["bert", "concepts", "frames", "glove", "motion", "regions"]
    assert {
        tuple(store[name].times(clip)) for name in ("frames", "motion", "regions", "concepts")
    } == {(0, 2.5, 5, 7.5, 10, 12.5)}
    command = ["show", str(real.store), clip, "--out", str(tmp_path / "sheet.png")]
    assert (
        main([*command, "--subtitles", str(real.annotations / f"tvqa_subtitles/{clip}.srt")]) == 0
    )
    assert np.array(Image.open(tmp_path / "sheet.png")).std() > 40
    assert main([*command, "--video", str(real.store.parent / "clips/train_clip_000.mp4")]) == 2
    assert "not the file that the rows came from" in capsys.readouterr().err


@pytest.fixture
def blind_run(tiny, tmp_path):
    """A run that learned its own word vectors from questions such as "What is it?"."""
    return train(replace(tiny, streams=(), blind=True, text="learned"), tmp_path / "run").path


def test_ask_names_the_words_that_training_lacked(blind_run, capsys):
    clip = INPUTS / "good/whole_seconds.mp4"
    reelqa.ask(blind_run, clip, "What is it?", ["cat", "dog"])
    assert "vocabulary" not in capsys.readouterr().err
    reelqa.ask(blind_run, clip, "What xylophone?", ["quokka", "dog"])
    assert "xylophone, quokka" in capsys.readouterr().err


def test_ask_breaks_ties_without_regard_to_position(blind_run):
    with asking(blind_run, INPUTS / "good/whole_seconds.mp4") as session:
        answers = {session.ask("what", order).answer for order in (["zzz", "qqq"], ["qqq", "zzz"])}
    assert len(answers) == 1
