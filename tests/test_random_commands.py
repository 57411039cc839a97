"""Random sequences of commands, mistakes and corruption, against a small store and two runs.

After each step no valid clip is lost, no file of the user's has changed, and every score that was
reported equals one computed afresh. Set REELQA_TEST_SEEDS=300 to try more sequences.
"""

import csv
import io
import json
import os
import random
import shutil
import tempfile
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import reelqa.train
from reelqa import ReelqaError, open_store
from reelqa.cli import main
from reelqa.store import PartWriter, write_feature
from reelqa.store.verify import verify_store
from tests.inference import tiny_chat

SEEDS = range(int(os.environ.get("REELQA_TEST_SEEDS", 6)))
STEPS = 25

COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}
SPLITS = {"train": range(6), "val": range(6, 9), "test": range(9, 13)}
CLIPS = [f"clip{number}" for number in range(13)]
SECONDS = 2
EXTRACTOR = """
from reelqa.features.extractor import Extractor
from reelqa.store import Layout
import numpy as np

class Corner(Extractor):
    outputs = ("frames",)
    layouts = {"frames": Layout.dense(6)}

    def compute(self, batch):
        return {"frames": np.array([[*rgb[0, 0], *rgb[-1, -1]] for rgb in batch]) / 256}
"""
EXTRACT = "--features corner.py:Corner --workers 0"
TRAIN = (
    "train --dataset custom --annotations annotations --store store --model tvqa --streams frames "
    "--width 8 --batch-size 1 --optimizer adam --learning-rate 0.005"
)
ZERO_SHOT = (
    "zero-shot model --dataset custom --annotations annotations --split test --frame-count 1 "
    "--store tokens --out zero-shot"
)
SUBTITLE_TEXTS = ("It is red", "Look at that", "Not green")
USERS_FILES = ("annotations", "other-annotations", "videos", "other-videos", "README.md")
OUTPUTS = [
    *("annotations/test.csv", "annotations/train.csv", "other-annotations/test.csv", "link.csv"),
    *("run/run.json", "run/best.safetensors", "run/results-test.json", "run/questions.json"),
    *("store/zarr.json", "store/frames/zarr.json", "store/frames", "store", "run", "videos"),
    *("videos/clip0.gif", "README.md", "out.csv", "out.json", "run/out.json", "new/out"),
]


def get_pixels(clip, shift):
    """A clip's colour, which `shift` changes, and a shade by which no two clips are alike."""
    number = CLIPS.index(clip)
    return list(COLOURS.values())[(number + shift) % 3], (10 * number, 7, 7)


def get_expected_rows(clip, shift, fps):
    colour, shade = get_pixels(clip, shift)
    return np.tile(np.array([*colour, *shade]) / 256, (round(SECONDS * fps), 1))


def write_videos(directory, shift):
    directory.mkdir()
    for clip in CLIPS:
        colour, shade = get_pixels(clip, shift)
        frames = [Image.new("RGB", (8, 8), colour) for _ in range(2)]
        for number, frame in enumerate(frames):
            frame.putpixel((7, 7), shade)
            frame.putpixel((3, 3), (number, 99, 99))  # or the two would be saved as one
        frames[0].save(directory / f"{clip}.gif", append_images=frames[1:], duration=500 * SECONDS)


def format_question(number, shift):
    answer = list(COLOURS)[(number + shift) % 3]
    return f"q{number},clip{number},Which colour?,{','.join(COLOURS)},{answer}\n"


def write_questions(path, numbers, shift):
    lines = [format_question(number, shift) for number in numbers]
    path.write_text("id,clip,question,choice1,choice2,choice3,answer\n" + "".join(lines))


def write_subtitles(clip, text):
    Path(f"annotations/subtitles/{clip}.srt").write_text(
        f"1\n00:00:00,000 --> 00:00:01,000\n{text}\n"
    )


def get_video_path(clip, shift):
    return f"{'other-' if shift else ''}videos/{clip}.gif"


@cache
def load_reference_model(directory):
    return tiny_chat.PlainModel(directory)


@cache
def compute_reference_probabilities(project_directory, clip, subtitle_text):
    """Of each colour, from transformers alone."""
    model = load_reference_model(project_directory / "model")
    speech = f"What is said in the video:\n{subtitle_text}\n\n"
    video = project_directory / get_video_path(clip, 0)
    return model.choose(video, 1, "Which colour?", list(COLOURS), speech)


def run_command(line):
    """Run reelqa, and return its exit status and what it printed. A traceback fails the test."""
    printed = io.StringIO()
    errors = io.StringIO()
    with redirect_stdout(printed), redirect_stderr(errors):
        try:
            status = main(line.split())
        except SystemExit as usage_error:
            status = usage_error.code
    print(f"$ reelqa {line}\n[{status}] {errors.getvalue()[-300:]}")  # shown if the test fails
    assert "Traceback" not in errors.getvalue()
    assert "--debug" not in errors.getvalue(), "an unexpected error"
    return status, printed.getvalue()


def read_files(*roots):
    paths = [path for root in map(Path, roots) for path in (root, *root.rglob("*"))]
    return {path: path.read_bytes() for path in paths if path.is_file()}


def read_shifts(store):
    """Which version of each readable clip a store holds. Any other rows fail the test."""
    try:
        frames = open_store(store)["frames"]
        clips = frames.clips()
    except ReelqaError:
        return {}
    shifts = {}
    for clip in clips:
        try:
            rows = frames.values(clip)
        except ReelqaError:
            continue
        versions = [get_expected_rows(clip, shift, frames.layout.fps) for shift in (0, 1)]
        shifts[clip] = [np.array_equal(rows, version) for version in versions].index(True)
    return shifts


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The directory in which the commands run, beside a copy of how it began."""
    directory = tmp_path_factory.mktemp("random") / "project"
    directory.mkdir()
    with chdir(directory):
        Path("corner.py").write_text(EXTRACTOR)
        Path("README.md").write_text("## My notes\n")
        Path("link.csv").symlink_to("annotations/val.csv")
        Path("bad").mkdir()
        Path("bad/clip0.gif").write_text("not an image")
        for prefix, shift in (("", 0), ("other-", 1)):
            write_videos(Path(f"{prefix}videos"), shift)
            Path(f"{prefix}annotations").mkdir()
            for split, numbers in SPLITS.items():
                write_questions(Path(f"{prefix}annotations/{split}.csv"), numbers, shift)
            assert (
                run_command(f"extract {prefix}videos --store {prefix}store --fps 2 {EXTRACT}")[0]
                == 0
            )
        assert run_command(f"{TRAIN} --epochs 6 --patience 20 --out run")[0] == 0
        Path("annotations/subtitles").mkdir()
        for clip in CLIPS:
            write_subtitles(clip, SUBTITLE_TEXTS[0])
        tiny_chat.save("smolvlm", Path("model"))
        assert run_command(f"{ZERO_SHOT} --clips videos")[0] == 0
    shutil.copytree(directory, directory.with_name("pristine"), symlinks=True)
    return directory


class RandomUser:
    """Takes random steps, and knows what must hold after each."""

    def __init__(self, seed, pristine):
        self.rng = random.Random(seed)
        self.pristine = pristine
        self.valid_clips = dict.fromkeys(CLIPS, 0)
        """The version of each clip that the store must be able to give."""
        self.fps = 2
        self.has_corrupt_records = False
        self.files = read_files(*USERS_FILES)
        self.weights = read_files("run/best.safetensors")
        self.test_data_states = []
        """Each state in which the run's own test data has been."""
        self.subtitle_texts = dict.fromkeys(CLIPS, SUBTITLE_TEXTS[0])
        self.record_test_data_state()

    def step(self):
        steps = [self.extract, self.repair, self.export, self.train, self.evaluate, self.report]
        steps += [self.extract, self.evaluate, self.report]
        steps += [self.corrupt_rows, self.corrupt_records, self.corrupt_run, self.edit_questions]
        steps += [self.run_zero_shot, self.edit_subtitles, self.interrupt_replacement]
        self.rng.choice(steps)()
        assert read_files(*USERS_FILES) == self.files
        assert Path("link.csv").is_symlink()
        assert read_files("run/best.safetensors") == self.weights
        assert json.loads(Path("run/run.json").read_text())["options"]
        assert not list(Path().rglob("*reelqa-partial*"))
        self.assert_valid_clips()
        self.record_test_data_state()

    def maybe_choose(self, *flags, chance=0.3):
        return self.rng.choice(flags) if self.rng.random() < chance else ""

    def run(self, line):
        """Run a command, now and then with a letter or a word missing."""
        words = line.split()
        index = self.rng.randrange(1, len(words))
        mistyped = self.rng.random() < 0.1 and words[index].startswith("--")
        if mistyped:
            words[index] = self.rng.choice([words[index][:-1] + "x", words[index][1:]])
        return run_command(" ".join(words))

    # The store

    def repair_copy(self):
        with tempfile.TemporaryDirectory() as scratch:
            copy = shutil.copytree("store", Path(scratch, "store"))
            verify_store(copy, repair=True)
            assert all(result.is_valid for result in verify_store(copy))
            return read_shifts(copy), open_store(copy)["frames"].layout.fps

    def assert_valid_clips(self):
        shifts, fps = self.repair_copy()
        assert self.valid_clips.items() <= shifts.items()
        assert fps == self.fps
        if not self.has_corrupt_records:
            assert self.valid_clips.items() <= read_shifts("store").items()

    def extract(self):
        clip = self.rng.choice(CLIPS)
        inputs = self.rng.choice(
            ["videos", "videos", f"videos/{clip}.gif", f"other-videos/{clip}.gif", "bad"]
        )
        fps = self.rng.choice([f"--fps {self.fps}", "--fps 2", "--fps 1", ""])
        flag = self.maybe_choose(
            "--overwrite", "--replace-feature frames", "--recompute", chance=0.6
        )
        dry_run = self.maybe_choose("--dry-run", chance=0.15)
        before = read_files("store")
        status, _ = self.run(f"extract {inputs} --store store {EXTRACT} {fps} {flag} {dry_run}")
        if dry_run:
            assert read_files("store") == before
        shifts, stored_fps = self.repair_copy()
        assert self.valid_clips.keys() <= shifts.keys()
        if "replace" in flag:
            self.fps = stored_fps
        else:
            changed = {name for name in self.valid_clips if shifts[name] != self.valid_clips[name]}
            assert not changed or (flag == "--overwrite" and status == 0)
            assert changed <= {clip} or inputs == "videos"
        self.valid_clips = shifts

    def interrupt_replacement(self):
        """Begin a replacement, extract another version of one clip, then finish the replacement."""
        if not self.valid_clips:
            return
        clip = self.rng.choice(sorted(self.valid_clips))
        old_shift = self.valid_clips[clip]
        flags = f"--store store {EXTRACT} --fps {self.fps}"
        replacement_flags = f"{flags} --replace-feature frames --overwrite"
        run_command(f"extract {get_video_path(clip, old_shift)} {replacement_flags}")
        status, _ = run_command(
            f"extract {get_video_path(clip, 1 - old_shift)} {flags} --overwrite"
        )
        if status == 0:
            self.valid_clips[clip] = 1 - old_shift
        other_paths = [get_video_path(c, self.valid_clips.get(c, 0)) for c in CLIPS if c != clip]
        run_command(f"extract {' '.join(other_paths)} {replacement_flags}")
        self.assert_valid_clips()
        self.valid_clips, _ = self.repair_copy()

    def repair(self):
        self.run("verify store --repair")
        if run_command("verify store")[0] == 0:
            self.has_corrupt_records = False
            counted = json.loads(run_command("info store --json")[1])["features"]["frames"][
                "entries"
            ]
            assert counted == len(read_shifts("store"))

    def corrupt_rows(self):
        if self.has_corrupt_records or not self.valid_clips:
            return
        frames = open_store("store")["frames"]
        clip = self.rng.choice(sorted(self.valid_clips))
        entry = frames.entry(clip)
        shard = Path(frames.get_shard_path(entry.part, "values"))
        row_bytes = frames.layout.columns["values"].nbytes
        neighbours = [name for name in self.valid_clips if frames.entry(name).part == entry.part]
        corruption = self.rng.choice(["zeroed", "zeroed", "cut", "deleted"])
        print(f"{clip} is {corruption}")
        if corruption == "zeroed":
            with shard.open("r+b") as file:
                file.seek(entry.start * row_bytes)
                file.write(bytes(row_bytes))
            lost = [clip]
        elif corruption == "cut":
            os.truncate(shard, entry.start * row_bytes)
            lost = [name for name in neighbours if frames.entry(name).stop > entry.start]
        else:
            shutil.rmtree(shard.parents[1])
            lost = neighbours
        for name in lost:
            del self.valid_clips[name]
        assert run_command("verify store")[0] == 1

    def corrupt_records(self):
        """One record at a time, so that another always survives to verify the clips."""
        if self.has_corrupt_records:
            return
        records = [Path("store/zarr.json"), Path("store/frames/zarr.json")]
        records += sorted(Path("store/frames").glob("*/zarr.json"))
        record = self.rng.choice(records)
        print(f"{record} is corrupted")
        if self.rng.random() < 0.5:
            record.unlink()
        else:
            record.write_text("")
        self.has_corrupt_records = True
        assert run_command("verify store")[0] == 1

    def export(self):
        layout = self.rng.choice(["npy", "npy", "hdf5", "tvqa-frames"])
        out = self.maybe_choose(*OUTPUTS, chance=0.5) or f"export{self.rng.randrange(99)}"
        status, _ = self.run(f"export store --layout {layout} --out {out}")
        if status == 0 and layout == "npy":
            exported = {path.stem: np.load(path) for path in Path(out, "frames").iterdir()}
            assert exported.keys() == self.valid_clips.keys()
            for clip, rows in exported.items():
                assert np.array_equal(
                    rows, get_expected_rows(clip, self.valid_clips[clip], self.fps)
                )

    # The run

    def train(self):
        epochs = self.rng.choice([6, 6, 3, 8])
        wrong_flag = self.maybe_choose(
            "--seed 1", "--blind", "--fusion mlb", "--out store", "--out annotations"
        )
        history = json.loads(Path("run/run.json").read_text())["history"]
        self.run(f"{TRAIN} --epochs {epochs} --patience 20 --out run {wrong_flag}")
        longer = json.loads(Path("run/run.json").read_text())["history"]
        assert longer[: len(history)] == history
        if len(longer) > len(history):
            assert not wrong_flag
            self.weights = read_files("run/best.safetensors")

    def corrupt_run(self):
        files = [Path("run/last.safetensors"), *sorted(Path("run").glob("results-*.json"))]
        file = self.rng.choice(files)
        print(f"{file} is corrupted")
        if self.rng.random() < 0.5:
            file.unlink(missing_ok=True)
        else:
            file.write_text("{")

    def edit_questions(self):
        """Sort or correct the test questions, or move a trained one there and hide the leak."""
        numbers = list(SPLITS["test"])
        self.rng.shuffle(numbers)
        leaked = [0] if self.rng.random() < 0.2 else []
        print(f"the test questions are now {numbers + leaked}")
        write_questions(Path("annotations/test.csv"), numbers + leaked, self.rng.randrange(2))
        write_questions(Path("annotations/train.csv"), SPLITS["train"][len(leaked) :], 0)
        self.files = read_files(*USERS_FILES)

    def record_test_data_state(self):
        state = (Path("annotations/test.csv").read_text(), dict(self.valid_clips))
        if self.fps == 2 and state not in self.test_data_states:
            self.test_data_states.append(state)

    def recompute_accuracy(self, table, shifts, split="test"):
        """Score a copy of the weights, with no kept results, on a store written from the truth."""
        questions = list(csv.DictReader(io.StringIO(table)))
        if any(row["clip"] not in shifts for row in questions):
            return None
        template = open_store(self.pristine / "store")["frames"]
        with tempfile.TemporaryDirectory() as scratch:
            store = Path(scratch, "store")
            with (
                write_feature(store, "frames", template.settings) as writer,
                PartWriter(writer.destination(template.layout, {})) as part,
            ):
                for clip, shift in (dict.fromkeys(CLIPS, 0) | shifts).items():
                    part.append(
                        {"times": template.times(clip), "values": get_expected_rows(clip, shift, 2)}
                    )
                    part.commit(clip)
            annotations = shutil.copytree(self.pristine / "annotations", Path(scratch, "tables"))
            (annotations / f"{split}.csv").write_text(table)
            run = shutil.copytree(self.pristine / "run", Path(scratch, "run"))
            shutil.copy("run/best.safetensors", run)
            result = reelqa.train.evaluate(run, split, annotations=annotations, store=store)
        right = [list(COLOURS)[result.predictions[row["id"]]] == row["answer"] for row in questions]
        return pytest.approx(np.mean(right), abs=1e-4)

    def evaluate(self):
        split = self.rng.choice(["test", "test", "val"])
        annotations = self.maybe_choose("other-annotations", "annotations")
        store = self.maybe_choose("other-store", "store")
        flags = f"--annotations {annotations}" if annotations else ""
        flags += f" --store {store}" if store else ""
        if self.rng.random() < 0.4:
            flags += (
                f" {self.rng.choice(['--predictions', '--answers'])} {self.rng.choice(OUTPUTS)}"
            )
        status, printed = self.run(f"evaluate run --split {split} --json {flags}")
        if status == 0:
            table = Path(annotations or "annotations", f"{split}.csv").read_text()
            shifts = dict.fromkeys(CLIPS, 1) if store == "other-store" else self.valid_clips
            assert store == "other-store" or self.fps == 2
            scores = json.loads(printed)
            assert scores["accuracy"] == self.recompute_accuracy(table, shifts, split)
            if "\nq0," in table:  # one trained question among several is counted, not refused
                assert any("train" in what for what in scores["adjustments"])

    def report(self):
        split = self.rng.choice(["test", "val"])
        out = self.maybe_choose(*OUTPUTS, chance=0.4) or "report.csv"
        flag = "--markdown" if out == "README.md" else "--csv"
        status, _ = self.run(f"report run --split {split} {flag} {out}")
        if status != 0:
            return
        (row,) = csv.DictReader(io.StringIO(Path(out).read_text()))
        if not row["score"]:
            assert row["failure"]
            return
        validation_state = (Path("annotations/val.csv").read_text(), dict.fromkeys(CLIPS, 0))
        states = [validation_state] if split == "val" else reversed(self.test_data_states)
        assert any(
            float(row["score"]) / 100 == self.recompute_accuracy(*state, split) for state in states
        )

    # The zero-shot run

    def edit_subtitles(self):
        clip = CLIPS[self.rng.choice(SPLITS["test"])]
        unused_texts = [text for text in SUBTITLE_TEXTS if text != self.subtitle_texts[clip]]
        self.subtitle_texts[clip] = self.rng.choice(unused_texts)
        print(f"the subtitles of {clip} are now {self.subtitle_texts[clip]!r}")
        write_subtitles(clip, self.subtitle_texts[clip])
        self.files = read_files(*USERS_FILES)
        self.assert_zero_shot_answers()

    def run_zero_shot(self):
        clips = self.rng.choice(["videos", "videos", "other-videos"])
        extra_flag = self.maybe_choose(
            "--sample 2", "--rotate", "--out run", "--out other-zero-shot"
        )
        self.run(f"{ZERO_SHOT} --clips {clips} {extra_flag}")
        self.assert_zero_shot_answers()

    def assert_zero_shot_answers(self):
        """`evaluate` must answer today's questions and subtitles, about the run's own clips."""
        status, printed = run_command("evaluate zero-shot --split test --json")
        assert status == 0
        result = json.loads(Path("zero-shot/results-test.json").read_text())
        confidences = dict(zip(result["id"], result["confidence"], strict=True))
        marks = []
        for row in csv.DictReader(Path("annotations/test.csv").read_text().splitlines()):
            subtitle_text = self.subtitle_texts[row["clip"]]
            expected = compute_reference_probabilities(self.pristine, row["clip"], subtitle_text)
            assert confidences[row["id"]] == pytest.approx(expected.max(), abs=1e-5)
            marks.append(list(COLOURS)[expected.argmax()] == row["answer"])
        assert json.loads(printed)["accuracy"] == pytest.approx(np.mean(marks))


@pytest.fixture
def user(project, seed):
    pristine = project.with_name("pristine")
    shutil.rmtree(project)
    shutil.copytree(pristine, project, symlinks=True)
    with chdir(project):
        yield RandomUser(seed, pristine)


@pytest.mark.parametrize("seed", [0])
def test_the_run_scores_otherwise_on_other_data(user):
    """Or a score on the wrong data would pass for the right one."""
    original, other = (Path(directory, "test.csv").read_text() for directory in USERS_FILES[:2])
    score = user.recompute_accuracy(original, user.valid_clips).expected
    assert user.recompute_accuracy(other, user.valid_clips) != score
    assert user.recompute_accuracy(original, dict.fromkeys(CLIPS, 1)) != score


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_every_step_preserves_the_invariants(user):
    for _ in range(STEPS):
        user.step()
