"""Published scores: accuracy in percent, or squared error for counts. Each is a single run.

They are from "Trying Bilinear Pooling in Video-QA" (Winterbottom et al.), unless `source` differs.
"""

from collections.abc import Iterator
from dataclasses import dataclass

BILINEAR_POOLING_PAPER = "Trying Bilinear Pooling in Video-QA"
_MODALITY_BIAS_PAPER = "On Modality Bias in the TVQA Dataset"

MEASURED_AGAINST = {"dual-stream": "tvqa"}
"""The model whose concat run the paper takes as another model's baseline."""


@dataclass(frozen=True)
class Experiment:
    score: float
    model: str
    fusion: str | None
    streams: tuple[str, ...]
    text: str | None
    source: str = BILINEAR_POOLING_PAPER

    @property
    def label(self) -> str:
        return " ".join(filter(None, [self.model, self.fusion, "+".join(self.streams), self.text]))


@dataclass(frozen=True)
class Benchmark:
    """One split of one dataset, and the experiments that were published on it."""

    dataset: str
    split: str
    question_count: int | None
    """None where the paper validates on a random tenth of the training questions."""
    experiments: list[Experiment]
    fold: int = 0
    training_question_count: int | None = None
    authors_score: float | None = None
    """That of the dataset's own baseline. The paper quotes this and the next from other work."""
    best_score: float | None = None


_FUSIONS = ("concat", "no-question", "mcb", "mlb", "mfb", "mfh", "blocktucker", "block", "dcca")
_S = ("subtitles",)
_SI = ("subtitles", "frames")
_VI = ("concepts", "frames")
_SVI = ("subtitles", "concepts", "frames")
_IM = ("frames", "motion")
_TVQA_SCORES_BY_FUSION = {
    (_VI, "glove"): (45.94, 45.58, 45.65, 41.98, 41.82, 44.44, 44.44, 41.09, 45.00),
    (_SVI, "glove"): (69.74, 68.31, 69.32, 69.30, 68.87, 68.43, 67.95, 65.31, 67.91),
    (_SVI, "bert"): (72.20, 70.43, 71.68, 69.04, 67.29, 67.29, 67.04, 66.94, 68.48),
}


def _list_hme_runs(concat_score: float, mcb_score: float | None = None) -> list[Experiment]:
    scores = {"concat": concat_score, "mcb": mcb_score}
    return [
        Experiment(score, "hme", fusion, _IM, "glove") for fusion, score in scores.items() if score
    ]


def _iter_tvqa_experiments() -> Iterator[Experiment]:
    for (streams, text), scores in _TVQA_SCORES_BY_FUSION.items():
        for fusion, score in zip(_FUSIONS, scores, strict=True):
            yield Experiment(score, "tvqa", fusion, streams, text)
    yield Experiment(41.70, "tvqa", "dcca", _VI, "bert")
    yield Experiment(66.07, "tvqa", "concat", _S, "glove", _MODALITY_BIAS_PAPER)
    yield Experiment(68.30, "tvqa", "concat", _S, "bert", _MODALITY_BIAS_PAPER)
    yield Experiment(67.78, "tvqa", "concat", _SI, "glove")
    yield Experiment(70.56, "tvqa", "concat", _SI, "bert")
    yield Experiment(63.46, "dual-stream", "mcb", _SI, "glove")
    yield Experiment(60.63, "dual-stream", "mcb", _SI, "bert")
    yield Experiment(62.71, "dual-stream", "mfh", _SI, "glove")
    yield Experiment(59.34, "dual-stream", "mfh", _SI, "bert")
    yield from _list_hme_runs(41.25, 41.09)


BENCHMARKS = (
    Benchmark(
        "tvqa",
        "val",
        15_253,
        list(_iter_tvqa_experiments()),
        training_question_count=122_039,
        authors_score=68.85,
    ),
    Benchmark("msvd-qa", "val", 6415, _list_hme_runs(30.94, 30.85), training_question_count=30_933),
    Benchmark(
        "msvd-qa",
        "test",
        13_157,
        _list_hme_runs(33.42, 33.78),
        training_question_count=30_933,
        authors_score=32.00,
        best_score=36.10,
    ),
    Benchmark("egovqa", "val", 173, _list_hme_runs(36.99)),
    Benchmark("egovqa", "test", 132, _list_hme_runs(37.12)),
    Benchmark("egovqa", "val", 167, _list_hme_runs(48.50), fold=1, authors_score=37.57),
    Benchmark("egovqa", "test", 173, _list_hme_runs(43.35), fold=1),
    Benchmark("egovqa", "val", 111, _list_hme_runs(45.05), fold=2),
    Benchmark("egovqa", "test", 187, _list_hme_runs(39.04), fold=2, authors_score=31.02),
    Benchmark("tgif-action", "val", None, _list_hme_runs(70.69, 73.56)),
    Benchmark("tgif-action", "test", 2274, _list_hme_runs(73.87, 73.00), authors_score=60.77),
    Benchmark("tgif-transition", "val", None, _list_hme_runs(76.33, 79.30)),
    Benchmark("tgif-transition", "test", 6232, _list_hme_runs(78.94, 77.10), authors_score=67.06),
    Benchmark("tgif-frameqa", "val", None, _list_hme_runs(52.48, 51.72)),
    Benchmark("tgif-frameqa", "test", 13_691, _list_hme_runs(51.41, 52.21), authors_score=49.27),
    Benchmark("tgif-count", "val", None, _list_hme_runs(3.95, 3.95)),
    Benchmark("tgif-count", "test", 3554, _list_hme_runs(3.92, 3.98), authors_score=4.28),
    Benchmark(
        "nextqa", "val", 4996, [Experiment(49.74, "HGA", None, _IM, "fine-tuned bert", "NExT-QA")]
    ),
    # DAQUAR has no reader of its own, so the sizes of both its splits identify it.
    Benchmark(
        "custom",
        "test",
        5673,
        [Experiment(20.7, "IMG-CNN", None, ("frames",), None, "Ma, Lu and Li (2016), on DAQUAR")],
        training_question_count=6795,
    ),
)
