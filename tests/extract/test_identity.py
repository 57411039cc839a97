"""A feature's identity, and its compatibility with stores of reelqa 0.1."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from reelqa import ReelqaError, open_store
from reelqa.extract import ExtractOptions, TextOptions, embed, extract
from reelqa.extract.from_metadata import load_recorded_specs
from reelqa.store import Layout, PartWriter, text_key, write_feature
from reelqa.util.files import hash_json
from tests.extract.mark_reader import MarkReader, extract_marks
from tests.features import tiny
from tests.support import store_rows, write_clip, write_tiny_dataset

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
EMPTY = hashlib.sha256().hexdigest()


@pytest.fixture
def files(tmp_path):
    (tmp_path / "w.pth").touch()
    for kind in ("objects", "attributes"):
        (tmp_path / f"{kind}_vocab.txt").write_text("Cat,kitten\n")
    weights = dict.fromkeys(("frames_weights", "motion_weights", "regions_weights"))
    return {name: str(tmp_path / "w.pth") for name in weights} | {"regions_labels": str(tmp_path)}


def get_identities(options):
    stages = options.resolve()
    return {output: spec.get_settings(output) for spec in stages for output in spec.outputs}


def test_the_papers_recipes_have_the_settings_that_the_first_release_stored(files, tmp_path):
    def build_settings(network, output, **options):
        return {"network": network, "output": output, "weights": EMPTY, "options": options}

    resnet = {"model_args": {}, "size": [224, 224], **IMAGENET}
    detector = {"count": 20, "short_side": 600, "selection": "ranked"}
    detector |= {"objects": ["cat"], "attributes": ["cat"]}
    assert get_identities(ExtractOptions(**files)) == {
        "frames": build_settings("timm", "frames", architecture="resnet101", **resnet),
        "motion": build_settings("c3d", "motion", layer="fc6", squashed=False),
        "regions": build_settings("frcnn", "regions", **detector),
        "concepts": build_settings("frcnn", "concepts", **detector),
    }
    stills = get_identities(ExtractOptions(recipe="mcb", frames_weights=files["frames_weights"]))
    resnet |= {"architecture": "resnet152", "size": [448, 448], "grid": True}
    assert stills == {name: build_settings("timm", name, **resnet) for name in ("frames", "grid")}

    tiny.save_bert(tmp_path / "bert")
    text = TextOptions(glove_weights=files["frames_weights"], bert_weights=str(tmp_path / "bert"))
    parts = ("model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json")
    digests = [hashlib.sha256((tmp_path / "bert" / p).read_bytes()).hexdigest() for p in parts]
    assert get_identities(text) == {
        "glove": {"network": "glove", "weights": EMPTY},
        "bert": build_settings("bert", "bert", max_tokens=300) | {"weights": hash_json(digests)},
    }


def test_a_threshold_is_in_the_identity_of_what_depends_on_it(files):
    default = get_identities(ExtractOptions(**files))
    strict = get_identities(ExtractOptions(feature_options=("concept_threshold=0.9",), **files))
    assert [name for name in default if default[name] != strict[name]] == ["concepts"]


def test_new_extractor_version_does_not_extend_a_feature(tmp_path, monkeypatch):
    extract_marks(write_clip(tmp_path / "a", [1]), tmp_path / "store")
    monkeypatch.setattr(MarkReader, "version", 2)
    with pytest.raises(ReelqaError, match=r"version .*2.*--replace-feature"):
        extract_marks(write_clip(tmp_path / "b", [1]), tmp_path / "store")


def test_rows_of_another_extractor_version_are_not_reproduced():
    old = {"settings": {"network": "timm", "version": 0}, "provenance": {}}
    with pytest.raises(ReelqaError, match=r"version 0 .*timm"):
        load_recorded_specs({"frames": old}, {})


@pytest.mark.parametrize("stored_as", ["cat", "[UNK]"])
def test_text_rows_of_the_first_release_grow_only_if_they_are_right(stored_as, tmp_path):
    plain = tiny.save_bert(tmp_path / "bert")
    store = write_tiny_dataset(tmp_path)
    options = TextOptions(bert_weights=str(tmp_path / "bert"))
    rows = plain(**tiny.build_tokenizer()(stored_as, return_tensors="pt")).last_hidden_state[0]
    with (
        write_feature(store, "bert", get_identities(options)["bert"]) as writer,
        PartWriter(writer.destination(Layout.dense(16, timed=False), {})) as part,
    ):
        part.append({"values": rows.numpy()})
        part.commit(text_key("cat"))
    if stored_as == "cat":
        assert embed("tvqa", tmp_path, store, options)["bert"].unchanged == 1
    else:
        with pytest.raises(ReelqaError, match=r"other rows for 'cat'.*--replace-feature bert"):
            embed("tvqa", tmp_path, store, options)


def test_legacy_feature_keeps_its_resize_mode(tmp_path):
    plain, path = tiny.save_timm_model(tmp_path)
    config = plain.pretrained_cfg
    network = {"architecture": "test_resnet", "model_args": {}, "size": config["input_size"][1:]}
    settings = {
        "sampling": {"rule": "rate", "fps": 3, "folder_fps": 3},
        "network": "timm",
        "output": "frames",
        "weights": hashlib.sha256(path.read_bytes()).hexdigest(),
        "options": {**network, "mean": config["mean"], "std": config["std"]},
    }
    old_rows = {"old": {"values": np.ones((1, plain.num_features))}}
    store_rows(tmp_path / "old", "frames", Layout.dense(plain.num_features), old_rows, settings)
    before = {file: file.read_bytes() for file in (tmp_path / "old").glob("frames/zarr.json")}
    Image.fromarray(tiny.make_images(1, 20, 90)[0]).save(clip := tmp_path / "new.png")

    named = ExtractOptions(
        features=("frames",), frames_weights=str(path), frames_model="test_resnet", workers=0
    )
    rows = {}
    for store, resize in (("old", None), ("squashed", "squash"), ("fresh", None)):
        extract(clip, tmp_path / store, replace(named, frames_resize=resize))
        rows[store] = torch.tensor(open_store(tmp_path / store).read("frames", "new"))
    assert torch.equal(rows["old"], rows["squashed"])
    assert not torch.equal(rows["old"], rows["fresh"])
    assert open_store(tmp_path / "old").clips("frames") == ["new", "old"]
    assert before == {file: file.read_bytes() for file in before}
    with pytest.raises(ReelqaError, match="other settings"):
        extract(clip, tmp_path / "old", replace(named, frames_resize="checkpoint"))
