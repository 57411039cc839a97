import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torchvision import ops

from benchmarks import formula_weights
from reelqa import ReelqaError
from reelqa.extract import ExtractOptions, sample_frames
from reelqa.extract.extractor_spec import load_networks
from reelqa.features import c3d, frcnn, frcnn_network
from reelqa.features.frcnn_network import pool_distinct_cells
from reelqa.features.runtime import BatchRunner, read_state_dict, resize, resize_and_crop
from tests import goldens
from tests.features.tiny import assert_within

pytestmark = pytest.mark.usefixtures("without_gpu")  # the tolerances are for float32

CPU = torch.device("cpu")
LABELS = {"objects": [f"o{i}" for i in range(1600)], "attributes": [f"a{i}" for i in range(400)]}


def build_detector(path, **options):
    defaults = {"count": 24, "short_side": 224, "selection": "ranked", "proposals": 32, **LABELS}
    settings = frcnn.VisualGenomeRegions.implied | defaults | options
    return frcnn.VisualGenomeRegions(path, **settings)


@torch.inference_mode()
def test_detector_reproduces_the_original(shared, checkpoints):
    golden = np.load(shared / "golden/frcnn.npz")
    network = build_detector(checkpoints.frcnn)
    image = network.prepare(np.array(Image.open(shared / "golden/frcnn_input.png")))
    pixels = network.build_network_input([image])
    assert_within(pixels[0, :, ::8, ::8], golden["input_slice"], 0.02)
    maps = network.backbone(pixels)
    assert_within(maps[0, ::16], golden["res4_slice"], 2e-3)
    raw = network.rpn_head(maps)[0]
    assert_within(raw, np.concatenate([golden["rpn_logits"], golden["rpn_deltas"]]), 2e-3)
    (proposals,) = network.propose_regions(maps, (224, 398))
    assert_within(proposals, golden["proposals"], 0.1)
    features = network.head(maps[0], proposals)
    assert_within(features, golden["proposal_features"], 1e-3)
    assert_within(
        network.head.compute_from_pooled_grids(maps[0], proposals),
        golden["proposal_features"],
        1e-3,
    )
    logits = network.predictor.cls_score(features)
    assert_within(logits, golden["class_logits"], 5e-3)
    assert_within(
        network.predictor.compute_attribute_logits(features, logits), golden["attr_logits"], 5e-3
    )
    outputs = network.compute_region_features(proposals, features, (224, 398))
    boxes, scores = outputs["regressed"], outputs["probabilities"].amax(1)
    assert_within(boxes, golden["proposal_boxes_regressed"], 0.1)
    assert_within(frcnn_network.select_ranked(boxes, scores, 24), golden["keep"], 0)
    assert_within(frcnn_network.select_ranked(boxes, scores, 30), golden["keep_30"], 0)
    in_source = outputs["proposals"] * 432 / 224
    scores, keep = frcnn_network.select_as_caffe(in_source, outputs["probabilities"], 0.2)
    assert_within(scores, golden["caffe_scores"], 1e-3)
    assert_within(keep, golden["caffe_keep"], 0)

    rows = network.compute([image, image])
    assert rows["regions"]["counts"].tolist() == [24, 24]
    tolerances = {"boxes": 0.1, "classes": 0, "attributes": 0, "scores": 1e-3, "values": 1e-3}
    for name, tolerance in {**tolerances, "attribute_scores": 1e-3}.items():
        assert_within(
            rows["regions"][name][24:], golden["features" if name == "values" else name], tolerance
        )
    first = f"a{golden['attributes'][0]} o{golden['classes'][0]}, "
    assert rows["concepts"][0].startswith(first)


@pytest.mark.parametrize("selection", ["ranked", "caffe"])
def test_detector_handles_few_or_no_boxes(checkpoints, selection):
    network = build_detector(checkpoints.frcnn, short_side=64, proposals=3, selection=selection)
    image = network.prepare(
        np.random.default_rng(0).integers(256, size=(9, 400, 3), dtype=np.uint8)
    )
    assert network.build_network_input([image]).shape == (1, 3, 32, 1000)
    regions = network.compute([image])["regions"]
    assert 1 <= regions["counts"][0] <= 3
    assert (regions["boxes"] >= 0).all()
    assert (regions["boxes"] <= np.array([400, 9, 400, 9]) + 1e-3).all()
    network.anchors = network.anchors - 10_000  # every box is clipped to nothing
    rows = network.compute([image])
    assert rows["regions"]["counts"].tolist() == [0]
    assert rows["concepts"] == [""]


@pytest.mark.parametrize("seed", range(3))
def test_pool_distinct_cells_matches_roi_pool(seed):
    torch.manual_seed(seed)
    feature_map = torch.randn(3, 38, 63)
    boxes = (torch.rand(400, 2, 2) * torch.tensor([1100, 700])).sort(1).values.flatten(1)
    boxes[::2] = (boxes[::2] / 8).round() * 8  # on rounding steps
    cells, lookup = pool_distinct_cells(feature_map, boxes, 14, 16)
    assert torch.equal(
        cells[lookup].permute(0, 3, 1, 2), ops.roi_pool(feature_map[None], [boxes], 14, 1 / 16)
    )


def test_box_growth_is_capped():
    box = frcnn_network.apply_deltas(
        torch.tensor([[0, 0, 16, 16.0]]), torch.tensor([[1, 0, 99, 0.0]]), (9, 999)
    )
    assert_within(box, [[0, 0, 24 + 500, 9]], 1e-3)


@pytest.mark.parametrize(("layout", "layer"), [("c3d_pytorch", "fc6"), ("mmaction2", "fc7")])
def test_c3d_reproduces_the_original(layout, layer, tmp_path):
    torch.save({"state_dict": formula_weights.create_c3d_state(layout)}, tmp_path / "c3d.pth")
    motion = c3d.Motion(tmp_path / "c3d.pth", layer=layer, squashed=False)
    golden = goldens.read("c3d")
    clip = torch.tensor(
        formula_weights.create_noise("input", (3, 16, 112, 112)), dtype=torch.float32
    )
    window = list(clip.permute(1, 2, 3, 0) + motion.mean.cpu())
    assert_within(motion.compute([window])["motion"][0], golden[layer].relu(), 1e-4)

    rgb = np.zeros((256, 512, 3), np.uint8)
    rgb[:, :256, 0] = 200  # the left half is red
    prepared = motion.prepare(rgb)
    red = 0 if layout == "mmaction2" else 2
    assert prepared.shape == (112, 112, 3)
    assert (prepared[:, :54, red] == 200).all()
    assert prepared[:, 58:].sum() == 0
    rows = [motion.compute([[frame] * 16])["motion"] for frame in (prepared, prepared.float())]
    assert_within(*rows, 0)


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (lambda state: state.pop("conv3a.bias"), "missing.*conv3a.bias"),
        (lambda state: state.update(extra=torch.zeros(1)), "unexpected.*extra"),
        (lambda state: state.update({"conv1.bias": torch.zeros(3)}), r"conv1.bias \(3,\)"),
    ],
)
def test_a_mismatched_checkpoint_is_rejected_with_its_keys(change, pattern, tmp_path):
    with torch.device("meta"):
        state = {
            k: torch.zeros(1, device="cpu").expand(v.shape)
            for k, v in c3d.build_layers().state_dict().items()
        }
    change(state)
    torch.save(state, tmp_path / "invalid.pth")
    with pytest.raises(ReelqaError, match=f"invalid.pth.*{pattern}"):
        c3d.Motion(tmp_path / "invalid.pth", layer="fc6", squashed=False)


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "executed").touch, ()

    torch.save({"weight": Payload()}, tmp_path / "payload.pth")
    with pytest.raises(ReelqaError, match=r"payload\.pth.*run code"):
        read_state_dict(tmp_path / "payload.pth")
    assert not (tmp_path / "executed").exists()


def test_running_out_of_memory_shrinks_the_batch():
    sizes = []

    def double_items(items):
        sizes.append(len(items))
        if len(items) > 3:
            raise torch.OutOfMemoryError
        return {"doubled": items * 2}

    assert BatchRunner(CPU)(double_items, torch.arange(10))["doubled"].tolist() == list(
        range(0, 20, 2)
    )
    assert sizes == [10, 5, 2, 2, 2, 2, 2]


@pytest.mark.parametrize("seed", range(3))
def test_classwise_nms_matches_torchvision(seed):
    torch.manual_seed(seed)
    boxes = (200 * torch.rand(120, 2, 2)).sort(1).values.flatten(1)
    probabilities = torch.rand(120, 7)
    expected = torch.zeros(120)
    for class_scores in probabilities.T:
        retained = ops.nms(boxes + torch.tensor([0, 0, 1, 1]), class_scores, 0.3)
        expected[retained] = torch.maximum(expected[retained], class_scores[retained])
    assert torch.equal(frcnn_network.select_as_caffe(boxes, probabilities, 0.2)[0], expected)


@pytest.mark.parametrize("shape", [(720, 1280), (288, 360), (90, 160), (36, 300), (301, 513)])
def test_resize_and_crop_matches_a_full_resize(shape):
    rgb = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    for size in ((128, 171), (128, int(shape[1] * 128 / shape[0] + 0.5)), (112, 112)):
        top, left = ((side - 112) // 2 for side in size)
        expected = resize(rgb, size)[top : top + 112, left : left + 112]
        assert torch.equal(resize_and_crop(rgb, size, 112), expected)


def test_resizing_matches_pillow():
    rgb = np.random.default_rng(0).integers(256, size=(301, 513, 3), dtype=np.uint8)
    assert_within(
        resize(rgb, (224, 224)),
        np.array(Image.fromarray(rgb).resize((224, 224), Image.BILINEAR)),
        1,
    )


@pytest.mark.downloads
def test_detr_finds_people_where_transformers_does(shared):
    (spec,) = ExtractOptions(recipe="light", features=("regions", "concepts")).resolve()
    (network,) = load_networks([spec])
    rgb = list(sample_frames(shared / "data/clips/people-detection.gif"))[2].rgb
    rows = network.compute([network.prepare(rgb)])
    assert "person" in rows["concepts"][0]

    processor = transformers.AutoImageProcessor.from_pretrained(spec.weights.path)
    reference = transformers.AutoModelForObjectDetection.from_pretrained(spec.weights.path)
    size = dict(zip(("height", "width"), network.prepare(rgb).pixels.shape[1:], strict=True))
    with torch.no_grad():
        outputs = reference(**processor(Image.fromarray(rgb), size=size, return_tensors="pt"))
    (detections,) = processor.post_process_object_detection(outputs, 0.5, [rgb.shape[:2]])
    order = detections["scores"].argsort(descending=True)
    assert_within(rows["regions"]["classes"], detections["labels"][order], 0)
    assert_within(rows["regions"]["boxes"], detections["boxes"][order].clamp_min(0), 1.5)
