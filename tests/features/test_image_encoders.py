import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from torchvision.transforms import functional

from reelqa import ReelqaError
from reelqa.extract import compute_features, sample_frames
from tests.features import tiny
from tests.features.tiny import SMALL, assert_within

pytestmark = pytest.mark.usefixtures("without_gpu")  # the tolerances are for float32

SQUARE = {"height": 32, "width": 32}
VIT = {**SMALL, "image_size": 32, "patch_size": 8}


def compute_rows(weights, features=("frames",), **options):
    outputs_by_feature = compute_features(
        tiny.make_images(), frames_weights=str(weights), features=features, **options
    )
    return [outputs_by_feature[feature].values for feature in features]


def build_timm_input(reference):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(reference))
    return torch.stack([transform(Image.fromarray(rgb)) for rgb in tiny.make_images()])


@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit", "test_convnext"])
def test_a_timm_model_uses_its_configured_preprocessing(architecture, tmp_path):
    reference, path = tiny.save_timm_model(tmp_path, architecture)
    features = reference.forward_features(build_timm_input(reference))
    pooled = reference.forward_head(features, pre_logits=True)
    cells = features[:, 1:] if features.ndim == 3 else features.flatten(2).mT
    frames, grid = compute_rows(path, ("frames", "grid"), frames_model=architecture, recipe="tvqa")
    assert_within(frames, pooled, 2e-3 * pooled.abs().max().item())
    assert_within(grid.reshape(cells.shape), cells, 2e-3 * cells.abs().max().item())


@pytest.mark.parametrize("pooling", ["checkpoint", "max"])
def test_a_timm_layer_is_pooled(pooling, tmp_path):
    reference, path = tiny.save_timm_model(tmp_path, "test_vit")
    outputs = []
    reference.blocks[1].register_forward_hook(lambda *call: outputs.append(call[-1]))
    reference(build_timm_input(reference))
    expected = outputs[0][:, 1:].amax(1) if pooling == "max" else outputs[0][:, 0]
    (actual,) = compute_rows(path, frames_model="test_vit", frames_layer=2, frames_pooling=pooling)
    assert_within(actual, expected, 1e-4)


def test_frames_size_resizes_a_timm_grid(tmp_path):
    _, path = tiny.save_timm_model(tmp_path, "test_vit")
    (grid,) = compute_rows(path, ("grid",), frames_model="test_vit", frames_size=48)
    assert grid.shape[1:3] == (3, 3)


def test_a_timm_layer_out_of_range_is_rejected(tmp_path):
    _, path = tiny.save_timm_model(tmp_path, "test_vit")
    with pytest.raises(ReelqaError, match="--frames-layer 99"):
        compute_rows(path, frames_model="test_vit", frames_layer=99)


def test_a_timm_clip_tower_keeps_its_projection(tmp_path):
    reference = timm.create_model("test_vit", num_classes=6).eval()
    reference.pretrained_cfg["tag"] = "clip_laion2b"
    timm.models.save_for_hf(reference, tmp_path, safe_serialization=True)
    assert_within(*compute_rows(tmp_path), reference(build_timm_input(reference)), 1e-4)


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    """A ViT classifier, which is saved without a pooler, with a cropping processor."""
    directory = tmp_path_factory.mktemp("vit")
    processor = transformers.BitImageProcessor(size={"shortest_edge": 40}, crop_size=SQUARE)
    config = transformers.ViTConfig(**VIT)
    model = tiny.save_model(directory, transformers.ViTForImageClassification, config, processor)
    return directory, model.vit, processor


def test_a_transformers_models_layers_and_poolings(vit):
    directory, reference, processor = vit
    pixels = processor(list(tiny.make_images()), return_tensors="pt")
    output = reference(**pixels, output_hidden_states=True)
    frames, grid = compute_rows(directory, ("frames", "grid"))
    assert_within(frames, output.last_hidden_state[:, 0], 1e-4)
    assert_within(grid, output.last_hidden_state[:, 1:].unflatten(1, (4, 4)), 1e-4)
    first_layer = output.hidden_states[1][:, 1:].mean(1)
    assert_within(
        *compute_rows(directory, frames_layer=1, frames_pooling="mean"), first_layer, 1e-4
    )


def test_a_transformers_layer_out_of_range_is_rejected(vit):
    with pytest.raises(ReelqaError, match=r"--frames-layer.*1\.\.2.* 3"):
        compute_rows(vit[0], frames_layer=3)


@pytest.mark.parametrize(
    ("resize", "side", "resized"),
    [("squash", None, [32, 32]), ("crop", None, [32]), ("checkpoint", 64, [80])],
)
def test_resize_options_match_torchvision(resize, side, resized, vit):
    directory, reference, processor = vit
    bicubic = functional.InterpolationMode.BICUBIC
    images = [functional.resize(Image.fromarray(p), resized, bicubic) for p in tiny.make_images()]
    cropped = [functional.center_crop(image, side or 32) for image in images]
    pixels = processor(cropped, do_resize=False, do_center_crop=False, return_tensors="pt")
    expected = reference(**pixels, interpolate_pos_encoding=True).last_hidden_state[:, 1:]
    (grid,) = compute_rows(directory, ("grid",), frames_resize=resize, frames_size=side)
    assert_within(grid.reshape(expected.shape), expected, 0.1)  # Pillow rounds pixels differently


@pytest.mark.parametrize(
    ("family", "config", "side"),
    [
        ("ResNet", {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1]}, 4),
        ("Swin", {"image_size": 32, "embed_dim": 6, "depths": [1, 1], "window_size": 4}, 4),
        ("Dinov2WithRegisters", VIT, 4),
    ],
)
def test_other_kinds_of_encoder_give_their_pooled_output(family, config, side, tmp_path):
    processor = transformers.ViTImageProcessor(size=SQUARE)
    config = getattr(transformers, f"{family}Config")(**config)
    reference = tiny.save_model(
        tmp_path, getattr(transformers, f"{family}Model"), config, processor
    )
    expected = reference(**processor(list(tiny.make_images()), return_tensors="pt")).pooler_output
    frames, grid = compute_rows(tmp_path, ("frames", "grid"))
    assert_within(frames, expected.flatten(1), 1e-4)
    assert grid.shape == (2, side, side, frames.shape[1])


def test_a_standalone_clip_encoder_keeps_its_projection(tmp_path):
    processor = transformers.ViTImageProcessor(size=SQUARE)
    config = transformers.CLIPVisionConfig(**VIT, projection_dim=6)
    reference = tiny.save_model(
        tmp_path, transformers.CLIPVisionModelWithProjection, config, processor
    )
    pixels = processor(list(tiny.make_images()), return_tensors="pt")
    assert_within(*compute_rows(tmp_path), reference(**pixels).image_embeds, 1e-4)


def test_a_model_without_an_image_processor_is_rejected(tmp_path):
    tiny.save_bert(tmp_path / "text")
    with pytest.raises(ReelqaError, match=r"text .*bert.*preprocessing"):
        compute_rows(tmp_path / "text")


def test_a_text_model_is_rejected_as_an_image_encoder(vit, tmp_path):
    tiny.save_bert(tmp_path / "text")
    vit[2].save_pretrained(tmp_path / "text")
    with pytest.raises(ReelqaError, match=r"text .*bert.*image encoder"):
        compute_rows(tmp_path / "text")


def test_a_model_with_remote_code_is_rejected(tmp_path):
    tiny.save_bert(tmp_path / "custom")
    auto_map = {"AutoModel": "custom.Model", "AutoConfig": "custom.Config"}
    tiny.update_json(tmp_path / "custom/config.json", model_type="novel", auto_map=auto_map)
    with pytest.raises(ReelqaError, match=r"custom .*remote code"):
        compute_rows(tmp_path / "custom")


def test_an_image_model_is_rejected_as_a_video_encoder(vit):
    with pytest.raises(ReelqaError, match=r"vit .*video encoder"):
        compute_features(tiny.make_images(), features=("motion",), motion_weights=str(vit[0]))


@pytest.mark.downloads
@pytest.mark.parametrize(
    "name",
    ["google/siglip-base-patch16-224", "facebook/dinov2-small", "google/vit-base-patch16-224"],
)
def test_real_encoders_equal_their_librarys_pipeline_on_a_real_clip(name, shared):
    clip = shared / "data/clips/people-detection.gif"
    frames = [sample.rgb for sample in sample_frames(clip, count=1)]
    actual = compute_features(frames, frames_weights=name)["frames"].values
    model = transformers.AutoModel.from_pretrained(name)
    encoder = getattr(model, "vision_model", model)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    pipeline = transformers.ImageFeatureExtractionPipeline(encoder, image_processor=processor)
    is_pooled = "vit" not in name  # that checkpoint has no pooler, so its row is the class token
    expected = pipeline(Image.fromarray(frames[0]), pool=is_pooled)
    expected = torch.tensor(expected if is_pooled else np.array(expected, np.float32)[:, 0])
    assert torch.cosine_similarity(torch.tensor(actual), expected).min() >= 0.999
