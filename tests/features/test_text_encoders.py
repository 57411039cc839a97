import pytest
import torch
import transformers

from reelqa import ReelqaError
from reelqa.extract import TextOptions, compute_features
from reelqa.features.bert import TokenEncoder
from tests.features import tiny
from tests.features.tiny import assert_within

TEXTS = ["Who opens the door?", "Théo", "", "a cat", "a dog", "dog " * 400]


def build_encoder(**options):
    (spec,) = TextOptions(**options).resolve()
    return spec.build()


@pytest.mark.parametrize(("positions", "limit"), [(512, 300), (20, 20)])
@pytest.mark.usefixtures("without_gpu")
def test_token_rows_match_transformers_up_to_the_length_limit(positions, limit, tmp_path):
    reference = tiny.save_bert(tmp_path, max_position_embeddings=positions)
    rows = build_encoder(bert_weights=str(tmp_path)).compute(TEXTS)["bert"]
    for text, actual in zip(TEXTS, rows, strict=True):
        ids = tiny.build_tokenizer()(text, truncation=True, max_length=limit, return_tensors="pt")
        assert_within(actual, reference(**ids).last_hidden_state[0], 1e-4)
    assert len(rows[-1]) == limit


def test_a_padding_sensitive_encoder_is_not_padded(tmp_path):
    config = transformers.FNetConfig(vocab_size=32, **tiny.SMALL)
    reference = tiny.save_model(tmp_path, transformers.FNetModel, config, tiny.build_tokenizer())
    texts = ["cat " * 10, "cat " * 9]
    rows = TokenEncoder(tmp_path, max_tokens=300).compute(texts)["bert"]
    for text, actual in zip(texts, rows, strict=True):
        ids = tiny.build_tokenizer()(text, return_tensors="pt")["input_ids"]
        assert_within(actual, reference(ids).last_hidden_state[0], 1e-4)


def test_a_text_model_with_a_decoder_is_rejected(tmp_path):
    config = transformers.T5Config(d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    tiny.save_model(tmp_path, transformers.T5Model, config, tiny.build_tokenizer())
    with pytest.raises(ReelqaError, match="decoder"):
        build_encoder(bert_weights=str(tmp_path))


def test_a_tokenizer_without_its_vocabulary_is_rejected(tmp_path):
    tiny.save_bert(tmp_path)
    tiny.build_tokenizer(words="").save_pretrained(tmp_path)
    with pytest.raises(ReelqaError, match=r"\[UNK\]"):
        build_encoder(bert_weights=str(tmp_path))


def test_a_model_without_a_tokenizer_is_rejected(tmp_path):
    tiny.save_bert(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(ReelqaError, match=r"bert .*no tokenizer"):
        build_encoder(bert_weights=str(tmp_path))


def test_siglip2_token_embeddings_ignore_case(tmp_path):
    tiny.save_joint_model(tmp_path, "Siglip")
    tiny.build_tokenizer(do_lower_case=False, model_input_names=["input_ids"]).save_pretrained(
        tmp_path
    )
    encoder = build_encoder(text=("bert",), bert_weights=str(tmp_path))
    capitalized, lowercase = encoder.compute(["A Cat", "a cat"])["bert"]
    assert capitalized == pytest.approx(lowercase, abs=1e-5)


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
@pytest.mark.usefixtures("without_gpu")
def test_joint_rows_reproduce_the_models_logits(family, tmp_path):
    reference = tiny.save_joint_model(tmp_path, family)
    texts = ["a cat", "who opens the door", "tape_dispenser", "dog " * 40]
    encoder = build_encoder(text=("joint",), joint_weights=str(tmp_path))
    words = torch.tensor(encoder.compute(texts)["joint"][:, 0])
    frames = compute_features(tiny.make_images(), frames_weights=str(tmp_path))["frames"].values
    cosines = torch.cosine_similarity(torch.tensor(frames)[:, None], words, -1)

    spaced = [text.replace("_", " ") for text in texts]
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path)(
        spaced, padding="max_length", truncation=True, max_length=12, return_tensors="pt"
    )
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    pixels = processor(list(tiny.make_images()), return_tensors="pt")
    logits = encoder.details["logit_scale"] * cosines + encoder.details["logit_bias"]
    assert_within(logits, reference(**tokens, **pixels).logits_per_image, 1e-3)


def test_joint_requires_an_image_text_model(tmp_path):
    tiny.save_bert(tmp_path / "bert")
    with pytest.raises(ReelqaError, match=r"bert .*image-text"):
        build_encoder(text=("joint",), joint_weights=str(tmp_path / "bert"))


@pytest.mark.usefixtures("without_gpu")
def test_an_image_text_model_gives_token_embeddings(tmp_path):
    reference = tiny.save_joint_model(tmp_path / "clip")
    (rows,) = build_encoder(bert_weights=str(tmp_path / "clip")).compute(["a cat"])["bert"]
    ids = tiny.build_tokenizer()("a cat", return_tensors="pt")["input_ids"]
    assert_within(rows, reference.text_model(ids).last_hidden_state[0], 1e-4)
