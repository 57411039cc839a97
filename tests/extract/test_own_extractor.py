import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from reelqa import ReelqaError, open_store
from reelqa.cli import main
from reelqa.extract import TextOptions, check_extractor, compute_features, embed
from reelqa.extract.from_metadata import extract_clip_from_metadata
from reelqa.features import EXTRACTORS, Extractor
from reelqa.store import Layout, text_key
from tests.features import tiny
from tests.support import INPUTS, ROOT, write_tiny_dataset

EXAMPLE = ROOT / "examples/colour_extractor.py"
ONE_CELL = ("--feature-options", "cells=1")
HUB_ONLY = ("whisper", "detr")
HEADER = """
import numpy as np
from reelqa.features import Checkpoint, Extractor, Window
from reelqa.store import Layout

class Own(Extractor):
    outputs = ("own",)

    def __init__(self, weights):
        self.layouts = {"own": Layout.dense(1)}

    def compute(self, batch):
        return {"own": [[np.mean(item)] for item in batch]}

"""


def write_extractor(directory, body=""):
    (directory / "own.py").write_text(HEADER + textwrap.indent(textwrap.dedent(body), "    "))
    return f"{directory}/own.py:Own"


def extract(directory, name, *flags):
    clip = directory / "red.png"
    if not clip.exists():
        Image.new("RGB", (8, 8), (255, 0, 51)).save(clip)
    return main(["extract", str(clip), "--store", str(directory / "s"), "--features", name, *flags])


def test_example_runs_on_a_worker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLE, tmp_path / "mine.py")
    assert extract(tmp_path, "mine.py:Colours", *ONE_CELL, "--workers", "1") == 0
    assert open_store("s").read("colours", "red")[0] == pytest.approx([1, 0, 0.2], abs=1e-3)


@pytest.fixture
def colours(tmp_path):
    """A feature that a copy of the example, mine.py, has stored."""
    file = shutil.copy(EXAMPLE, tmp_path / "mine.py")
    assert extract(tmp_path, f"{file}:Colours", *ONE_CELL) == 0
    return open_store(tmp_path / "s")["colours"]


@pytest.fixture
def edited_file(colours, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(file.read_text().replace("255", "256"))
    return file


def extract_again(feature, moved=None, **keywords):
    clip = Path(feature.entry("red").path)
    records = {"x": feature.record}
    return extract_clip_from_metadata(clip, records, moved=moved or {}, **keywords)["x"]


def test_recorded_extractor_needs_trust(colours):
    with pytest.raises(ReelqaError, match=r"mine\.py:Colours.*--trust-code"):
        extract_again(colours)


def test_recorded_extractor_reproduces_its_rows(colours):
    reproduced = extract_again(colours, trust_code=True)
    assert np.array_equal(reproduced.values("red"), colours.values("red"))
    assert reproduced.entry("red").checksum == colours.entry("red").checksum


def test_edited_extractor_does_not_extend_its_feature(edited_file, tmp_path, capsys):
    assert extract(tmp_path, f"{edited_file}:Colours", *ONE_CELL) == 2
    assert "code was" in capsys.readouterr().err


def test_edited_extractor_does_not_reproduce_its_feature(colours, edited_file):
    with pytest.raises(ReelqaError, match=r"mine\.py:Colours.*--weights x="):
        extract_again(colours, trust_code=True)


def test_unedited_copy_replaces_an_edited_extractor(colours, edited_file):
    assert "red" in extract_again(colours, {"x": f"{EXAMPLE}:Colours"}, trust_code=True)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("import not_installed", "cannot import the extractor"),
        ("outputs = 'own'", "outputs must be a tuple"),
        ("source = 'smell'", "its source is 'smell'"),
        ("source = 'windows'", "must set self.window"),
        ("compute = Extractor.compute", "no compute method"),
        ("def __init__(self, weights): pass", "sets no Layout"),
        ("def __init__(self): pass", "failed in its constructor: TypeError"),
        ("def prepare(self, rgb): return 1 / 0", "failed in prepare: ZeroDivisionError"),
        ("def compute(self, batch): return [1]", "must return a dict"),
        ("def compute(self, b): return {'own': np.ones((len(b), 3))}", "layout needs (2, 1)"),
        ("def compute(self, b): return {'own': [[np.nan]] * len(b)}", "are not finite"),
        ("def compute(self, b): return {'own': [[np.mean(b)]] * len(b)}", "changes with its batch"),
    ],
)
def test_a_broken_extractor_is_named_before_any_work(body, message, tmp_path, capsys):
    assert extract(tmp_path, write_extractor(tmp_path, body)) == 2
    output = capsys.readouterr().err
    assert "own.py:Own" in output
    assert message in output
    assert not (tmp_path / "s/own").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--feature-options", "cels=3"], "unknown option, cels: colours has cells"),
        (["--feature-options", "colours.cells=many"], "cannot be 'many'; it takes int"),
        (["--replace-feature", "color"], "names color, but this command makes colours"),
        (["framez"], "choose from frames, grid, motion, regions, concepts, transcript"),
        (["bert"], "reelqa embed --text bert"),
    ],
)
def test_a_mistyped_name_lists_the_right_ones(flags, message, tmp_path, capsys):
    assert extract(tmp_path, f"{EXAMPLE}:Colours", *flags) == 2
    assert message in capsys.readouterr().err


def test_an_extractor_of_sound_with_a_checkpoint(tmp_path):
    body = """
        source = "sound"
        checkpoint = Checkpoint("lab/missing.pt")

        def __init__(self, weights):
            self.gain = float(weights.read_text())
            self.layouts = {"own": Layout.dense(1)}

        def prepare(self, sound):
            return self.gain * len(sound.samples) / 16000
    """
    (gain := tmp_path / "gain.txt").write_text("10")
    options = {
        "features": (write_extractor(tmp_path, body),),
        "feature_options": (f"weights={gain}",),
    }
    extracted = compute_features(INPUTS / "good/audio_first.mp4", **options)["own"]
    assert extracted.times.tolist() == [0]
    assert extracted.values.item() == pytest.approx(10 * 7, abs=1)  # the clip has 7 s of sound


@pytest.mark.parametrize("variable", ["self.net", "net"])
def test_weights_that_were_not_declared_never_mix_in_a_feature(variable, tmp_path, capsys):
    body = f"""
        def __init__(self, weights):
            import torch
            {variable} = net = torch.nn.Linear(1, 1, bias=False)
            net.weight.data.fill_(float(open("{tmp_path}/gain").read()))
            self.compute = lambda batch: {{"own": net(torch.ones(len(batch), 1))}}
            self.layouts = {{"own": Layout.dense(1)}}
    """
    name = write_extractor(tmp_path, body)
    (tmp_path / "gain").write_text("2")
    assert extract(tmp_path, name) == extract(tmp_path, name, "--recompute") == 0
    (tmp_path / "gain").write_text("2.002" if variable == "self.net" else "3")
    assert extract(tmp_path, name, "--recompute") == 2
    assert "a file that it loads has changed" in capsys.readouterr().err
    assert open_store(tmp_path / "s").read("own", "red").item() == 2
    assert extract(tmp_path, name, "--replace-feature", "own") == 0
    assert open_store(tmp_path / "s").read("own", "red").item() > 2


def test_an_extractor_of_text(tmp_path):
    body = """
        source = "text"

        def __init__(self, weights, *, scale=1):
            self.scale = scale
            self.layouts = {"own": Layout.dense(1, timed=False)}

        def compute(self, texts):
            return {"own": [[[self.scale * len(word)] for word in text.split()] for text in texts]}
    """
    options = TextOptions(text=(write_extractor(tmp_path, body),), text_options=("scale=2",))
    store = write_tiny_dataset(tmp_path)
    assert not embed("tvqa", tmp_path, store, options)["own"].failed
    assert open_store(store).read("own", text_key("What is it?")).tolist() == [[8], [4], [6]]


def test_a_class_can_be_checked_from_python():
    class Noisy(Extractor):
        outputs = ("noise",)

        def __init__(self, weights, *, spread=1.0):
            self.spread = spread
            self.layouts = {"noise": Layout.dense(4)}

        def compute(self, batch):
            return {"noise": np.random.default_rng().normal(1, self.spread, (len(batch), 4))}

    check_extractor(Noisy, spread=0)
    with pytest.raises(ReelqaError, match=r"Noisy.*from call to call"):
        check_extractor(Noisy)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.downloads) if n in HUB_ONLY else n for n in EXTRACTORS],
)
def test_every_built_in_extractor_conforms(name, checkpoints, tmp_path):
    check_extractor(name, **tiny.build_extractor_options(name, tmp_path, checkpoints))
