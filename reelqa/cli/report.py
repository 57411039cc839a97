import logging
from pathlib import Path

from reelqa.datasets import Split
from reelqa.util.errors import is_debug_enabled
from reelqa.util.object_storage import Location

logger = logging.getLogger(__name__)


def main(
    runs: list[Path],
    /,
    split: Split = "val",
    baseline: Path | None = None,
    html: Path | None = None,
    markdown: Path | None = None,
    csv: Path | None = None,
    latex: Path | None = None,
    store: Location | None = None,
) -> None:
    """Compare runs. Those that differ only in their seed are averaged, and folds are pooled.

    Args:
        runs: Runs, sweeps, or directories of runs.
        split: Which split's scores to show. Folds are always pooled on their held-out questions.
        baseline: A run to measure offsets from. Default: each row's counterpart with concat,
            without fine-tuning or without frames, or else the linear probe.
        html: Write one self-contained page, with figures and the most confident errors.
        markdown: Write the tables as Markdown.
        csv: Write the main table's numbers.
        latex: Write the tables for booktabs.
        store: Where the runs' store is now, if it has moved. --html finds the clips through it.
    """
    from reelqa.experiments.report import build_report, to_terminal
    from reelqa.experiments.report.formats import write_report_files
    from reelqa.store import open_store

    if store:
        open_store(store)  # raises for a mistyped path before any file is written
    sections = build_report(runs, split, baseline)
    print(to_terminal(sections))
    paths = {"html": html, "markdown": markdown, "csv": csv, "latex": latex}
    write_report_files(sections, {name: path for name, path in paths.items() if path}, store)
    if is_debug_enabled():
        for run in sections[-1].unscored:
            if run.failure.traceback:
                logger.info("%s: %s", run.path.name, run.failure)
