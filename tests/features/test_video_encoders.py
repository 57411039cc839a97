import numpy as np
import pytest
import transformers

from reelqa.extract import compute_features
from tests.features import tiny
from tests.features.tiny import SMALL, assert_within

SIZES = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}
VIDEO = {**SMALL, "image_size": 32, "patch_size": 16, "num_frames": 4}
PREDICTOR = {"pred_hidden_size": 12, "pred_num_hidden_layers": 1, "pred_num_attention_heads": 1}
JEPA = {**SMALL, **PREDICTOR, "crop_size": 32, "patch_size": 16, "frames_per_clip": 4}


@pytest.mark.parametrize(
    ("family", "config", "processor", "stride"),
    [
        ("VideoMAE", VIDEO, lambda: transformers.VideoMAEImageProcessor(**SIZES), 1),
        ("VideoMAE", VIDEO, lambda: transformers.VideoMAEVideoProcessor(**SIZES), 2),
        ("VJEPA2", JEPA, lambda: transformers.VJEPA2VideoProcessor(crop_size=32), 1),
        ("Timesformer", VIDEO, lambda: transformers.VideoMAEImageProcessor(**SIZES), 1),
    ],
)
def test_motion_matches_transformers_on_the_window_around_a_row(
    family, config, processor, stride, tmp_path
):
    config = getattr(transformers, f"{family}Config")(**config)
    processor = processor()
    reference = tiny.save_model(
        tmp_path, getattr(transformers, f"{family}Model"), config, processor
    )
    frames = tiny.make_images(count=7)
    features_by_name = compute_features(
        frames,
        features=("motion",),
        motion_weights=str(tmp_path),
        feature_options=(f"stride={stride}",),
    )
    for row in (0, 3, 6):
        window = (row + stride * np.arange(-2, 2)).clip(0, 6)
        output = reference(**processor(list(frames[window]), return_tensors="pt"))
        assert_within(
            features_by_name["motion"].values[row], output.last_hidden_state[0].mean(0), 1e-3
        )
