import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.testing import assert_close

import reelqa
from benchmarks import plain_image_models as plain
from benchmarks.image_tasks import write_image_tasks
from reelqa import ReelqaError, fusion, open_store
from reelqa.cli import main
from reelqa.datasets import load
from reelqa.extract import ExtractOptions, extract
from reelqa.models import ModelConfig, build, image_base
from reelqa.streams.batch import Batch, Sequences
from reelqa.streams.kinds import Stream
from reelqa.train import TrainOptions, evaluate, train
from tests.datasets.helpers import write_json
from tests.support import create_resolved_inputs


def create_tiny_network(directory, architecture):
    torch.manual_seed(0)
    network = timm.create_model(architecture).eval()
    save_file(network.state_dict(), path := directory / f"{architecture}.safetensors")
    return network, ExtractOptions(
        recipe="mcb", frames_weights=str(path), frames_model=architecture, workers=0
    )


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    write_image_tasks(directory := tmp_path_factory.mktemp("images"), {"train": 3, "val": 2})
    options = replace(
        create_tiny_network(directory, "test_resnet")[1], proposals=directory / "proposals.jsonl"
    )
    assert extract(directory / "images", directory / "store", options).stored == 5
    sizes = {"width": 6, "epochs": 1, "fusion_dim": 20}
    return TrainOptions(
        dataset="vqa-v2",
        annotations=directory,
        store=directory / "store",
        model="image-qa",
        **sizes,
    )


def create_random_sequences(lengths, width=None):
    total = sum(lengths)
    return Sequences(
        torch.randn(total, width).double() if width else torch.randint(9, (total,)),
        np.array(lengths),
    )


def build_small_model(model, stream, task, glove=False, **options):
    torch.manual_seed(0)
    config = ModelConfig(
        model=model,
        options={"width": 3, **options},
        streams=stream,
        fusion="mcb",
        fusion_options={"hidden_dim": 7},
        task=task,
        classes=6,
        vocabulary_size=9,
        text_width=4,
        glove=glove,
    )
    return build(config).double().eval()


@pytest.mark.parametrize("task", ["word", "choice"])
@pytest.mark.parametrize(("glimpses", "glove"), [(0, False), (1, False), (2, True)])
def test_question_answering_follows_its_formulas(task, glimpses, glove, monkeypatch):
    monkeypatch.setattr(image_base, "_CACHED_ELEMENTS", 60)
    stream = Stream("grid", 5, cells=4) if glimpses else Stream("rows", 5)
    model = build_small_model(
        "image-qa", {"grid": stream}, task=task, glimpses=glimpses, glove=glove
    )
    if glove:
        model.glove.normal_()
    choices = create_random_sequences([1, 2, 3, 2] * 3) if task == "choice" else None
    cells = {"grid": create_random_sequences([4 if glimpses else 1] * 3, 5)}
    batch = Batch(create_random_sequences([2, 5, 1]), choices, cells, torch.tensor([0, 1, 2]))
    results = []
    for scores in (model(batch).scores, plain.score_answers(model, batch)):
        results.append([scores, *torch.autograd.grad(scores.sin().sum(), list(model.parameters()))])
    assert_close(*results, atol=1e-7, rtol=1e-6)


def test_padded_grounding_follows_its_formulas():
    model = build_small_model("grounding", {"regions": Stream("items", 5)}, task="box")
    phrases = create_random_sequences([2, 4])
    regions = create_random_sequences([3, 6], 5)
    actual = model(Batch(phrases, None, {"regions": regions}, torch.zeros(2))).scores
    first = Batch(
        Sequences(phrases.rows[:2], np.array([2])),
        None,
        {"regions": Sequences(regions.rows[:3], np.array([3]))},
        None,
    )
    assert_close(
        actual[:1].softmax(1)[:, :3],
        plain.score_regions(model, first).softmax(1),
        atol=1e-9,
        rtol=0,
    )


@pytest.mark.parametrize("name", ["concat", "sum", "product", *fusion.OPERATORS])
@pytest.mark.parametrize("model", ["image-qa", "grounding"])
@pytest.mark.slow
def test_every_fusion_trains_and_reloads(model, name, tasks, tmp_path):
    dataset = "vqa-v2" if model == "image-qa" else "flickr30k-entities"
    run = train(replace(tasks, model=model, dataset=dataset, fusion=name), tmp_path / "run")
    assert evaluate(run.path).scores["accuracy"] == run.record.best["accuracy"]


@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit"])
def test_image_features_equal_the_reference_network(architecture, tmp_path):
    network, options = create_tiny_network(tmp_path, architecture)
    upright = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8)
    ).resize((90, 60))
    exif = Image.Exif()
    exif[0x0112] = 6
    (images := tmp_path / "images").mkdir()
    for name in ("1", "2"):
        upright.rotate(90, expand=True).save(images / f"{name}.png", exif=exif)
    (images / "3.jpg").write_bytes(b"broken")
    (tmp_path / "boxes.jsonl").write_text(
        json.dumps({"image": "1.png", "boxes": [[10, 20, 70, 50]]})
    )
    summary = extract(
        images, tmp_path / "store", replace(options, proposals=tmp_path / "boxes.jsonl")
    )
    assert "no boxes" in summary.failed[str(images / "2.png")]
    assert "3.jpg cannot be read" in summary.failed[str(images / "3.jpg")]

    def compute_features(image, side):
        x = torch.tensor(np.array(image.resize((side, side), Image.BILINEAR))) / 255
        mean, std = (torch.tensor(network.pretrained_cfg[key]) for key in ("mean", "std"))
        return network.forward_features(((x - mean) / std).permute(2, 0, 1)[None]).detach()

    store, input_size = open_store(tmp_path / "store"), network.pretrained_cfg["input_size"][1]
    whole, crop = (
        compute_features(upright, 448 if "resnet" in architecture else input_size),
        compute_features(upright.crop((10, 20, 70, 50)), input_size),
    )
    grid = whole.permute(0, 2, 3, 1) if whole.ndim == 4 else whole[:, 1:].unflatten(1, (10, 10))
    assert store.read("grid", "1").shape == grid.shape
    pooled = [network.forward_head(x, pre_logits=True).detach() for x in (whole, crop)]
    for name, expected in zip(("grid", "frames", "regions"), (grid, *pooled), strict=True):
        actual = torch.tensor(np.array(store.read(name, "1"))).float().flatten()
        assert torch.cosine_similarity(actual, expected.flatten(), 0) > 0.9999


@pytest.fixture(scope="module")
def image_path(tasks):
    return tasks.annotations / "images/COCO_val2014_000000000000.png"


@pytest.fixture(scope="module")
def qa_run(tasks, tmp_path_factory):
    return train(replace(tasks, fusion="mcb"), tmp_path_factory.mktemp("qa") / "run").path


@pytest.fixture(scope="module")
def grounding_run(tasks, tmp_path_factory):
    options = replace(tasks, model="grounding", dataset="flickr30k-entities")
    return train(options, tmp_path_factory.mktemp("grounding") / "run").path


def test_ask_agrees_with_evaluate_on_an_image(tasks, qa_run, image_path):
    answer = reelqa.ask(qa_run, image_path, load("vqa-v2", tasks.annotations, "val")[0].text)
    assert answer.answer == evaluate(qa_run).predictions["0"]
    assert np.array(answer.attention).sum((1, 2)) == pytest.approx([1, 1])


def test_ask_draws_attention_maps(qa_run, image_path, tmp_path):
    output_path = tmp_path / "maps.png"
    assert main(["ask", str(qa_run), str(image_path), "What?", "--out", str(output_path)]) == 0
    assert Image.open(output_path).width > 1000


def test_ask_agrees_with_evaluate_on_a_box(tasks, grounding_run, image_path, tmp_path, capsys):
    phrase = load("flickr30k-entities", tasks.annotations, "val")[0]
    boxes = open_store(tasks.store)["regions"].rows(image_path.stem)["boxes"]
    flags = ["--json", "--out", str(tmp_path / "box.png"), "--boxes", *map(str, boxes.ravel())]
    assert main(["ask", str(grounding_run), str(image_path), phrase.text, *flags]) == 0
    box = json.loads(capsys.readouterr().out)["answer"]
    assert tuple(box) == evaluate(grounding_run).predictions[phrase.id]


def test_grounding_requires_boxes(grounding_run, image_path):
    with pytest.raises(ReelqaError, match="--boxes"):
        reelqa.ask(grounding_run, image_path, "the star")


def test_flickr_joins_an_entitys_boxes(tmp_path):
    for name in ("Sentences", "Annotations"):
        (tmp_path / name).mkdir()
    (tmp_path / "test.txt").write_text("7\r\n")
    (tmp_path / "Sentences/7.txt").write_text(
        "[/EN#1/people/other Two men] on [/EN#2/scene a street] .\n"
    )
    box = "<object><name>9</name><name>1</name><bndbox><xmin>{}</xmin><ymin>1</ymin>"
    box += "<xmax>{}</xmax><ymax>10</ymax></bndbox></object>"
    (tmp_path / "Annotations/7.xml").write_text(
        f"<a>{box.format(1, 4)}{box.format(8, 10)}<object><name>2</name></object></a>"
    )
    (phrase,) = load("flickr30k-entities", tmp_path, "test")
    expected = ("Two men", (0, 0, 10, 10), ("people", "other"))
    assert (phrase.text, phrase.answer, phrase.groups) == expected


def write_visual7w(directory, **extra_keys):
    pair = {"question": "What?", "answer": "Yes.", "multiple_choices": ["A.", "B.", "C."]}
    images = []
    for number, split in enumerate(("train", "val")):
        pairs = [{**pair, "type": "what", "qa_id": 50 * number + index} for index in range(20)]
        images.append({"image_id": number, "split": split, "qa_pairs": pairs})
    write_json(directory / "dataset_v7w_telling.json", {"images": images, **extra_keys})


def test_visual7w_choices_are_shuffled(tmp_path):
    write_visual7w(tmp_path)
    questions = load("visual7w", tmp_path, "val")
    assert {(q.clip, q.choices[q.answer]) for q in questions} == {("v7w_1", "Yes.")}
    assert {q.answer for q in questions} == {0, 1, 2, 3}


def test_blind_model_learns_a_constant_visual7w_answer(tasks, tmp_path):
    write_visual7w(tmp_path)
    options = replace(tasks, dataset="visual7w", annotations=tmp_path, blind=True)
    run = train(replace(options, epochs=30, patience=30, learning_rate=0.01), tmp_path / "run")
    assert evaluate(run.path).scores["accuracy"] == 1


def test_visual7w_pointing_task_is_rejected(tmp_path):
    write_visual7w(tmp_path, boxes=[])
    with pytest.raises(ReelqaError, match=r"telling\.json.*pointing"):
        load("visual7w", tmp_path, "val")


def test_visual_genome_adds_no_validation_image(tasks, tmp_path):
    answers = [(1, "On the star."), (1, "A big star."), (1, "Purple."), (2, "It is a circle.")]
    pairs = [
        {"qa_id": number, "image_id": image, "question": "What?", "answer": answer}
        for number, (image, answer) in enumerate(answers)
    ]
    write_json(tmp_path / "question_answers.json", [{"id": 1, "qas": pairs}, {"id": 3, "qas": []}])
    images = [{"image_id": 1, "coco_id": 2}, {"image_id": 2, "coco_id": 0}]
    write_json(tmp_path / "image_data.json", images)
    questions = (
        create_resolved_inputs(replace(tasks, extra_data=tmp_path)).load_split("train").questions
    )
    assert [(q.id, q.answer) for q in questions[12:]] == [("vg0", "star")]


@pytest.fixture
def vqa_directory(tasks, tmp_path):
    """The VQA annotations, with a test-dev split of one question."""
    directory = shutil.copytree(tasks.annotations, tmp_path / "vqa")
    questions = [{"question_id": 5, "image_id": 3, "question": "What?"}]
    content = {"data_subtype": "test-dev2015", "questions": questions}
    write_json(directory / "v2_OpenEnded_mscoco_test-dev2015_questions.json", content)
    return directory


def test_vqa_test_dev_uses_the_test_images(vqa_directory):
    assert load("vqa-v2", vqa_directory, "test")[0].clip == "COCO_test2015_000000000003"


def test_vqa_submission_has_the_official_keys(tasks, vqa_directory, tmp_path):
    run = train(replace(tasks, annotations=vqa_directory, blind=True, glimpses=0), tmp_path / "run")
    path = tmp_path / "results.json"
    assert main(["submit", str(run.path), "--out", str(path)]) == 0
    assert [sorted(row) for row in json.loads(path.read_text())] == [["answer", "question_id"]]


def test_vqa_results_file_is_scored(tasks, tmp_path, capsys):
    rows = [{"question_id": number, "answer": "star"} for number in range(8)]
    path = write_json(tmp_path / "results.json", rows)
    flags = ["--dataset", "vqa-v2", "--annotations", str(tasks.annotations)]
    assert main(["score", str(path), *flags]) == 0
    star_count = sum(q.answer == "star" for q in load("vqa-v2", tasks.annotations, "val"))
    assert f"val: accuracy {star_count / 8:.2%}" in capsys.readouterr().out
