"""Which texts the `joint` feature holds, and how they are normalised."""

import numpy as np
import pytest
import torch

from reelqa import open_store
from reelqa.cli import main
from reelqa.cluster import ClusterOptions
from reelqa.extract import TextOptions
from reelqa.extract.from_metadata import embed_texts_from_metadata
from reelqa.extract.run import RunOptions
from reelqa.extract.text import Corpus, store_corpus
from reelqa.features.joint_text import JointText
from reelqa.store import text_key
from tests.features import tiny


@pytest.fixture(scope="module")
def siglip2(tmp_path_factory):
    """Like SigLIP 2: the SigLIP architecture, with a case-sensitive tokenizer."""
    directory = tmp_path_factory.mktemp("siglip2")
    model = tiny.save_joint_model(directory, "Siglip")
    tokenizer = tiny.build_tokenizer(do_lower_case=False, model_input_names=["input_ids"])
    tokenizer.save_pretrained(directory)

    def encode(text):
        tokens = tokenizer([text], padding="max_length", max_length=12, return_tensors="pt")
        with torch.no_grad():
            return model.get_text_features(**tokens).pooler_output

    assert not torch.allclose(encode("Cat"), encode("cat"), atol=1e-2)
    return directory, encode


@pytest.fixture
def embed(siglip2, tmp_path):
    """Embed a table of questions, and return the stored feature."""

    def embed_table(*flags, choice="Cat"):
        (tmp_path / "data").mkdir(exist_ok=True)
        for split in ("train", "val"):
            table = f"clip,question,a0,a1,answer\n{split},who opens?,{choice},door,door\n"
            (tmp_path / f"data/{split}.csv").write_text(table)
        dataset = ["--dataset", "custom", "--annotations", str(tmp_path / "data")]
        text = ["--text", "joint", "--joint-weights", str(siglip2[0]), "--workers", "0"]
        assert main(["embed", *dataset, *text, "--store", str(tmp_path / "store"), *flags]) == 0
        return open_store(tmp_path / "store")["joint"]

    return embed_table


@pytest.fixture
def cased_feature(embed, monkeypatch):
    """A feature that was stored before texts were lowercased."""
    with monkeypatch.context() as patch:
        patch.setattr("reelqa.features.joint_text.needs_lowercase", lambda _: False)
        return embed("--with-questions")


def test_questions_are_not_encoded(embed):
    assert set(embed().clips()) == {text_key("Cat"), text_key("door")}


def test_questions_are_added_on_request(embed):
    embed()
    assert text_key("who opens?") in embed("--with-questions")


def test_feature_exists_for_a_dataset_without_text_answers(siglip2, tmp_path):
    specs = TextOptions(text=("joint",), joint_weights=str(siglip2[0])).resolve()
    corpus = Corpus(phrases={"how many?"}, questions={"how many?"})
    store_corpus(corpus, specs, tmp_path, RunOptions(cluster=ClusterOptions(workers=0)))
    assert "joint" in open_store(tmp_path)


def test_stored_rows_are_those_of_lowercase_text(embed, siglip2):
    tiny.assert_within(embed().values(text_key("Cat")), siglip2[1]("cat"), 5e-3)


def test_encoder_lowercases_without_a_store(siglip2, without_gpu):
    directory, encode = siglip2
    rows = JointText(directory, joint_space="").compute(["Cat"])["joint"]
    tiny.assert_within(rows[0], encode("cat"), 1e-4)


def test_cased_feature_is_extended_with_cased_rows(cased_feature, embed, siglip2, capsys):
    feature = embed(choice="a Dog")
    assert "--replace-feature joint" in capsys.readouterr().err
    tiny.assert_within(feature.values(text_key("a Dog")), siglip2[1]("a Dog"), 5e-3)


def test_cased_feature_is_reproduced_for_its_runs(cased_feature):
    reproduced = embed_texts_from_metadata(["Cat"], "joint", cased_feature.record, moved={})
    expected = cased_feature.values(text_key("Cat"))
    np.testing.assert_allclose(reproduced.values(text_key("Cat")), expected, atol=5e-3)


def test_replacement_lowercases_every_stored_text(cased_feature, embed, siglip2):
    feature = embed("--replace-feature", "joint")
    assert set(feature.clips()) == set(map(text_key, ["Cat", "door", "who opens?"]))
    tiny.assert_within(feature.values(text_key("Cat")), siglip2[1]("cat"), 5e-3)
