"""Extractors, which turn frames, audio or text into rows. Importing one does not import torch."""

from reelqa.features.extractor import Extractor, Resolved, Window
from reelqa.features.weights import Checkpoint
from reelqa.util.registry import Registry

EXTRACTORS: Registry[type[Extractor]] = Registry(
    "extractor",
    {
        "timm": "reelqa.features.appearance:Appearance",
        "image-encoder": "reelqa.features.image_encoder:ImageEncoder",
        "c3d": "reelqa.features.c3d:Motion",
        "video-encoder": "reelqa.features.video_encoder:VideoEncoder",
        "frcnn": "reelqa.features.frcnn:VisualGenomeRegions",
        "detr": "reelqa.features.detr:TransformersRegions",
        "detectron2": "reelqa.features.detectron:DetectronRegions",
        "proposals": "reelqa.features.proposals:ProposalRegions",
        "whisper": "reelqa.features.transcript:Transcript",
        "bert": "reelqa.features.bert:TokenEncoder",
        "joint": "reelqa.features.joint_text:JointText",
        "glove": "reelqa.features.glove:WordVectors",
    },
    base="reelqa.features:Extractor",
)
"""Stores record these names. The first extractor that provides an output is its default."""

__all__ = ["EXTRACTORS", "Checkpoint", "Extractor", "Resolved", "Window"]
