"""One module for each family of annotation files."""

from typing import TYPE_CHECKING

from reelqa.util.registry import Registry

if TYPE_CHECKING:
    from reelqa.datasets.dataset import Dataset

_BUILT_IN = {
    "tvqa": "tvqa:TVQA",
    "tvqa-plus": "tvqa:TVQAPlus",
    "tgif-action": "tgif:Action",
    "tgif-transition": "tgif:Transition",
    "tgif-count": "tgif:Count",
    "tgif-frameqa": "tgif:FrameQA",
    "msvd-qa": "msvd:MSVDQA",
    "msrvtt-qa": "msvd:MSRVTTQA",
    "egovqa": "egovqa:EgoVQA",
    "youtube2text-qa": "msvd:YouTube2TextQA",
    "nextqa": "nextqa:NExTQA",
    "activitynet-qa": "activitynet:ActivityNetQA",
    "intentqa": "nextqa:IntentQA",
    "video-mme": "video_mme:VideoMME",
    "longvideobench": "longvideobench:LongVideoBench",
    "egoschema": "egoschema:EgoSchema",
    "mvbench": "mvbench:MVBench",
    "mlvu": "mvbench:MLVU",
    "tempcompass": "tempcompass:MultiChoice",
    "tempcompass-caption-matching": "tempcompass:CaptionMatching",
    "tempcompass-yes-no": "tempcompass:YesNo",
    "vqa-v1": "vqa:VQAv1",
    "vqa-v2": "vqa:VQAv2",
    "visual-genome": "vqa:VisualGenome",
    "visual7w": "vqa:Visual7W",
    "flickr30k-entities": "flickr:Flickr30kEntities",
    "custom": "custom:Custom",
}
DATASETS: "Registry[type[Dataset]]" = Registry(
    "dataset",
    {name: f"{__name__}.{location}" for name, location in _BUILT_IN.items()},
    base="reelqa.datasets:Dataset",
)
