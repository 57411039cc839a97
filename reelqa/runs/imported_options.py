"""The options of a run whose predictions another program made."""

from dataclasses import dataclass

from reelqa.datasets import DatasetOptions
from reelqa.util.component_options import option
from reelqa.util.object_storage import Location, parse_location


@dataclass(frozen=True, kw_only=True)
class ImportedOptions(DatasetOptions):
    """What the user states about the predictions. reelqa cannot check it."""

    name: str
    """The label in reports. Runs with one name are seeds or folds of one row."""
    seed: int = 0
    gold_spans: bool = False
    """Whether the model was shown each question's annotated span."""
    store: Location | None = option(None, affects_identity=False, is_input_path=True)
    """A store that records the clips' files, for the frames of a report."""
    skip_missing: bool = option(False, affects_identity=False)
    """Without effect, because every question needs a prediction."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "store", self.store and parse_location(self.store).absolute())
