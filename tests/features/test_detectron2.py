"""Runs where detectron2 is installed, such as conda-forge's build. The weights are random."""

import pickle

import numpy as np
import pytest
import torch

from reelqa import ReelqaError, open_store
from reelqa.extract import ExtractOptions, extract, sample_frames
from tests.support import INPUTS

pytest.importorskip("detectron2")


@pytest.mark.parametrize(
    ("name", "width"),
    [
        ("COCO-Detection/faster_rcnn_R_50_FPN_1x", 1024),
        ("COCO-Detection/faster_rcnn_R_50_C4_1x", 2048),
        ("Misc/cascade_mask_rcnn_R_50_FPN_1x", 1024),
    ],
)
def test_regions_match_detectron2s_predictor(name, width, tmp_path):
    from detectron2 import model_zoo
    from detectron2.config import get_cfg
    from detectron2.engine import DefaultPredictor
    from detectron2.modeling import build_model

    (file := tmp_path / "config.yaml").write_text(
        f"_BASE_: {model_zoo.get_config_file(name + '.yaml')}\nINPUT: {{MIN_SIZE_TEST: 96}}\n"
        "MODEL: {DEVICE: cpu, PIXEL_STD: [500, 500, 500], RPN: {POST_NMS_TOPK_TEST: 12},"
        " ROI_HEADS: {SCORE_THRESH_TEST: 0.0}}\n"
    )
    (config := get_cfg()).merge_from_file(file)
    torch.manual_seed(0)
    state = {key: tensor.numpy() for key, tensor in build_model(config).state_dict().items()}
    state |= {key: 0.2 * state[key] for key in state if key.endswith("conv3.norm.weight")}
    (weights := tmp_path / "model.pkl").write_bytes(
        pickle.dumps({"model": state, "__author__": ""})
    )
    config.MODEL.WEIGHTS, clip = str(weights), INPUTS / "good/short_200ms.mp4"
    detector = {
        "detector": "detectron2",
        "regions_config": str(file),
        "regions_weights": str(weights),
    }
    options = ExtractOptions(
        features=("regions", "concepts"), regions_count=5, workers=0, **detector
    )
    assert extract(clip, tmp_path / "store", options).stored == 1

    actual = open_store(tmp_path / "store")["regions"].rows(clip.stem)
    expected = DefaultPredictor(config)(next(sample_frames(clip)).rgb[..., ::-1])["instances"][:5]
    assert actual["values"].shape == (5, width)
    assert actual["classes"].tolist() == expected.pred_classes.tolist()
    np.testing.assert_allclose(actual["boxes"], expected.pred_boxes.tensor, atol=0.01)
    np.testing.assert_allclose(actual["scores"], expected.scores, atol=1e-5)

    weights.write_bytes(pickle.dumps({"model": dict(list(state.items())[1:])}))
    with pytest.raises(ReelqaError, match="missing keys"):
        extract(clip, tmp_path / "other", options)
