"""Each dataset's script, from raw clips and annotations to a store, on tiny networks."""

import json
import runpy
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from reelqa import ReelqaError, open_store
from reelqa.cli import main, run
from reelqa.extract import ExtractOptions, compute_features
from reelqa.features.joint_text import JointText
from reelqa.store import Layout, PartWriter, cue_rows, text_key, write_feature
from tests.features import tiny
from tests.support import INPUTS, ROOT, write_clip

TGIF_HEADER = "gif_name\tquestion\ta1\ta2\ta3\ta4\ta5\tanswer\tvid_id\tkey\n"
EGOVQA_HEADER = "video,cam,start,end,question,a1,a2,a3,a4,a5,label\n"
MSVD = json.dumps([{"id": 1, "video_id": 1, "question": "who opens the door?", "answer": "cat"}])
FILES = {
    "tgif": {"Test_action_question.csv": f"{TGIF_HEADER}a\twho?\tdoor\tb\tc\td\te\t0\tA1\t1\n"},
    "msvd": {"train_qa.json": MSVD, "val_qa.json": MSVD},
    "egovqa": {
        "data_split.json": json.dumps([[["1_D"], ["2_D"], ["3_D"]]] * 3),
        "qa.csv": EGOVQA_HEADER + "".join(f"{n},D,1,3,who,door,b,c,d,e,0\n" for n in (1, 2, 3)),
    },
}


def run_script(name, directory, *flags):
    path_flags = [f"--{part}={directory / part}" for part in ("clips", "annotations", "store")]
    program = runpy.run_path(str(ROOT / f"pipelines/{name}_extract.py"))["main"]
    return run(program, [*path_flags, "--workers", "0", *map(str, flags)])


@pytest.mark.parametrize(
    ("name", "flags", "frames", "fps"),
    [
        ("tgif", ["--tasks", "action"], [i * 42 // 35 for i in range(35)], 10),
        ("msvd", [], np.linspace(0, 42, 22)[1:21].astype(int), 30),
        ("egovqa", [], range(42), 30),
    ],
)
def test_a_papers_script_samples_as_its_paper_did(name, flags, frames, fps, tmp_path):
    write_clip(tmp_path / "clips/a", range(42))
    (tmp_path / "annotations").mkdir()
    for file, text in FILES[name].items():
        (tmp_path / "annotations" / file).write_text(text)
    (tmp_path / "glove.txt").write_text("door 1 2\n")
    tiny.save_video_encoder(tmp_path / "video")
    flags = [*flags, "--frames-weights", tiny.save_timm_model(tmp_path)[1], "--frames-size", 32]
    flags += ["--frames-model", "test_resnet", "--motion-weights", tmp_path / "video"]
    assert run_script(name, tmp_path, *flags, "--glove-weights", tmp_path / "glove.txt") == 0
    store = open_store(tmp_path / "store")
    assert store.features() == ["frames", "glove", "motion"]
    for feature in ("frames", "motion"):
        assert store[feature].times("a") == pytest.approx(np.array(frames) / fps)
    assert store.read("glove", "door").tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("recipe", "architecture", "motion"),
    [
        ("tgif-qa", "resnet152", {"layer": "fc6", "squashed": False}),
        ("msvd-qa", "vgg16", {"layer": "fc7", "squashed": True}),
        ("egovqa", "vgg16", {"layer": "fc6", "squashed": False}),
    ],
)
def test_a_papers_recipe_has_its_papers_networks(recipe, architecture, motion, tmp_path):
    (copy := tmp_path / "copy.pth").touch()
    options = ExtractOptions(recipe=recipe, frames_weights=str(copy), motion_weights=str(copy))
    frames, c3d = options.resolve()
    assert (frames.options["architecture"], frames.options["crop"]) == (architecture, None)
    assert c3d.get_settings("motion")["options"] == motion
    assert options.unaltered_recipe() == recipe


@pytest.fixture
def stills(tmp_path):
    """Numbered images, which would pass for the frames of one clip."""
    for directory in ("clips", "annotations"):
        (tmp_path / directory).mkdir()
    for number, image in enumerate(tiny.make_images(), 1):
        Image.fromarray(image).save(tmp_path / f"clips/image{number}.png")
    for split, row in (("train", "image1,who?,tape_dispenser"), ("val", "image2,what?,unseen")):
        (tmp_path / f"annotations/{split}.csv").write_text(f"clip,question,answer\n{row}\n")
    tiny.save_joint_model(tmp_path / "model")
    return tmp_path


def test_modern_script_stores_images_with_joint_text(stills, monkeypatch):
    unavailable = replace(JointText.checkpoint, source=str(stills / "not-downloaded"))
    monkeypatch.setattr(JointText, "checkpoint", unavailable)  # the frames' model must suffice
    weights = ["--frames-weights", stills / "model", "--bert-weights", stills / "model"]
    assert run_script("modern", stills, "--stills", *weights, "--rename", "bert=words") == 0
    store = open_store(stills / "store")
    assert store.features() == ["frames", "joint", "words"]
    assert store.clips("frames") == ["image1", "image2"]
    assert store.clips("joint") == [text_key("tape_dispenser")]
    assert store["joint"].width == store["frames"].width
    images, texts = (store[name].record["provenance"] for name in ("frames", "joint"))
    assert all(images[key] == texts[key] for key in ("joint_space", "logit_scale", "logit_bias"))

    again = ["--stills", *weights, "--replace-feature", "frames", "joint", "--text", "joint"]
    assert run_script("modern", stills, *again) == 0
    assert run_script("modern", stills, *again, "--replace-feature", "motion") == 2


def test_embed_derives_its_inputs_from_the_store(stills):
    store, model = stills / "store", str(stills / "model")
    flags = ["--store", str(store), "--workers", "0"]
    modern = ["--recipe", "modern", "--stills", "--frames-weights", model]
    assert main(["extract", str(stills / "clips"), *modern, *flags]) == 0
    with (
        write_feature(store, "said", {}) as writer,
        PartWriter(writer.destination(Layout.cues(), {})) as part,
    ):
        part.append(cue_rows([(0, 1, "(Ann:) a dog")]))
        part.commit("image1")
    dataset = ["--dataset", "custom", "--annotations", str(stills / "annotations")]
    assert main(["embed", *dataset, *flags, "--bert-weights", model]) == 0
    assert text_key("(Ann:) a dog") in open_store(store)["bert"]
    assert open_store(store)["joint"].record["provenance"]["weights"]["source"] == model


def test_a_python_call_gives_the_rows_that_a_store_would(stills):
    clip = shutil.copy(INPUTS / "good/whole_seconds.mp4", stills)
    options = {"frames_weights": str(stills / "model"), "recipe": "modern"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert main(["extract", clip, "--store", f"{stills}/s", "--features", "frames", *flags]) == 0
    stored = open_store(stills / "s")["frames"]
    computed = compute_features(clip, features=("frames",), **options)["frames"]
    assert computed.values == pytest.approx(stored.values("whole_seconds"), abs=2e-3)
    assert computed.times.tolist() == stored.times("whole_seconds").tolist()
    with pytest.raises(ReelqaError, match=r"one is \(3, 8, 8\) float64"):
        compute_features(np.zeros((1, 3, 8, 8)), features=("frames",), **options)
