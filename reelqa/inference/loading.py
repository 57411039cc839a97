"""Load the predictor of a run. No other module branches on a run's kind."""

from collections.abc import Callable, Mapping
from pkgutil import resolve_name

from reelqa.inference.base import Predictor
from reelqa.runs.run import Run
from reelqa.util.errors import get_by_name
from reelqa.util.process_resources import disable_gc

_LOADERS = {  # imported on use, since each needs libraries that take seconds to import
    "trained": "reelqa.inference.trained.predictor:TrainedPredictor.from_run",
    "fine-tuned": "reelqa.inference.trained.fine_tuned:FineTunedPredictor.from_run",
    "zero-shot": "reelqa.inference.cached:CachedPredictor.from_run",
    "imported": "reelqa.inference.imported:ImportedPredictor.from_run",
}


def load_predictor(
    run: Run, *, trust_code: bool = False, code: Mapping[str, str] | None = None
) -> Predictor:
    """`code` gives, by role, the current location of outside code, which is then trusted."""
    kind = "fine-tuned" if run.record.is_fine_tuned else run.record.kind
    with disable_gc():  # importing torch makes a million long-lived objects
        loader: Callable[..., Predictor] = resolve_name(get_by_name(_LOADERS, kind, "kind of run"))
    return loader(run, trust_code=trust_code, code=code or {})
