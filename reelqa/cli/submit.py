from pathlib import Path

from reelqa.datasets.submissions import SubmissionMetadata
from reelqa.evaluation.exports import write_submission
from reelqa.util.object_storage import Location
from reelqa.util.process_resources import is_main_process


def main(
    run: Path,
    /,
    out: Path,
    entry: SubmissionMetadata,
    annotations: Path | None = None,
    store: Location | None = None,
    trust_code: bool = False,
) -> None:
    """Write the file that the leaderboard of TVQA, VQA or LongVideoBench takes. Nothing is sent.

    Args:
        run: The run's directory.
        out: The file to write.
        annotations: Default: the directory that the run trained on.
        store: Default: the store that the run trained on.
        trust_code: Run the code from outside reelqa that the run names.
    """
    write_submission(run, out, entry, annotations, store, trust_code=trust_code)
    if is_main_process():
        print(f"Wrote {out}")
