from pathlib import Path

from reelqa.cluster import ClusterOptions
from reelqa.experiments.sweep.grid import UNSET, Grid
from reelqa.train import TrainOptions


def main(out: Path, grid: Grid, *, training: TrainOptions = UNSET, cluster: ClusterOptions) -> bool:
    """Train every combination of the grid's axes, then report. Running it again resumes.

    Commas make a component's option an axis, as in --fusion-options rank=5,10 dropout=0,0.2.
    With --folds K, every row is cross-validated, and the report pools its folds.

    Args:
        out: The sweep's directory; each run gets a directory in it.
    """
    from reelqa.experiments.report import build_report, to_terminal
    from reelqa.experiments.sweep.runner import run_sweep

    failures = run_sweep(training, grid, out, cluster)
    print(to_terminal(build_report([out]), details=False))
    return bool(failures)
