"""A recipe is a sampling and a list of extractors."""

from dataclasses import dataclass

from reelqa.decode import Sampling
from reelqa.extract.extractor_config import ExtractorConfig


@dataclass(frozen=True)
class Recipe:
    sampling: Sampling
    extractors: tuple[ExtractorConfig, ...]
    text: tuple[ExtractorConfig, ...]
    """What a pipeline embeds afterwards."""
    stills: bool = False
    """Whether images are separate clips, and not the frames of one."""


def _create_timm_config(model: str) -> ExtractorConfig:
    return ExtractorConfig("timm", ("frames",), {"recipe_model": model})


_C3D = ExtractorConfig("c3d", ("motion",))
_BERT = ExtractorConfig("bert", ("bert",))
_GLOVE = ExtractorConfig("glove", ("glove",))

RECIPES = {
    "tvqa": Recipe(
        Sampling(fps=3),
        (_create_timm_config("resnet101"), _C3D, ExtractorConfig("frcnn", ("regions", "concepts"))),
        text=(_GLOVE, _BERT),
    ),
    "modern": Recipe(
        Sampling(fps=1),
        (
            ExtractorConfig("image-encoder", ("frames",)),
            ExtractorConfig("whisper", ("transcript",)),
        ),
        text=(ExtractorConfig("joint", ("joint",)), _BERT),
    ),
    "light": Recipe(
        Sampling(fps=3),
        (_create_timm_config("resnet50"), ExtractorConfig("detr", ("regions", "concepts"))),
        text=(_BERT,),
    ),
    # Directories of these datasets hold every frame; their rate only labels the rows with times.
    "tgif-qa": Recipe(
        Sampling("at-most", count=35, folder_fps=10),
        (_create_timm_config("resnet152"), _C3D),
        text=(ExtractorConfig("glove", ("glove",), {"weights": "glove-42b"}),),
    ),
    "msvd-qa": Recipe(
        Sampling("inner", count=20, folder_fps=30),
        (
            _create_timm_config("vgg16"),
            ExtractorConfig("c3d", ("motion",), {"layer": "fc7", "squashed": True}),
        ),
        text=(_GLOVE,),
    ),
    "egovqa": Recipe(
        Sampling("every", folder_fps=30), (_create_timm_config("vgg16"), _C3D), text=(_GLOVE,)
    ),
    "mcb": Recipe(
        Sampling("every"),
        (
            ExtractorConfig(
                "timm", ("frames", "grid"), {"recipe_model": "resnet152", "recipe_size": 448}
            ),
        ),
        text=(_GLOVE,),
        stills=True,
    ),
}
