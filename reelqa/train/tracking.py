"""Log a run's curves through accelerate's trackers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from reelqa.runs.run import Run
from reelqa.util.errors import ReelqaError

if TYPE_CHECKING:
    from accelerate.tracking import GeneralTracker

LogMetrics = Callable[[Mapping[str, float], int], None]
"""Takes values by name, and the step that they belong to."""

_LOCAL_TRACKER = "tensorboard"


def require_trackers(names: Sequence[str]) -> None:
    if not names:
        return
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

    installed = set(map(str, get_available_trackers()))
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            known = ", ".join(LOGGER_TYPE_TO_CLASS)
            raise ReelqaError(f"unknown tracker {name!r}; choose from {known} or none")
        if name not in installed:
            raise ReelqaError(f"the {name} tracker is not installed; run: pip install {name}")


@contextmanager
def open_trackers(run: Run, names: Sequence[str]) -> Iterator[LogMetrics]:
    """Only the trackers in `names` are started, so nothing leaves the machine unless asked."""
    trackers: list[GeneralTracker] = []

    def log_metrics(values: Mapping[str, float], step: int) -> None:
        for tracker in trackers:
            tracker.log(dict(values), step=step)

    with ExitStack() as stack:
        for name in names:
            from accelerate import PartialState
            from accelerate.tracking import LOGGER_TYPE_TO_CLASS

            PartialState()  # a tracker asks it whether this is the main process
            tracker_class = LOGGER_TYPE_TO_CLASS[name]
            if tracker_class.requires_logging_directory:
                tracker = tracker_class(
                    name, run.path
                )  # writes into the subdirectory `name` of the run
            else:
                tracker = tracker_class(run.path.name)
            tracker.start()
            stack.callback(tracker.finish)
            if name != _LOCAL_TRACKER:  # run.json has the options; a remote page needs them too
                tracker.store_init_configuration(run.record.settings)
            trackers.append(tracker)
        yield log_metrics
