from reelqa.store.verify import VerificationResult, verify_store
from reelqa.util.object_storage import Location


def main(store: Location, /, repair: bool = False) -> bool:
    """Check every byte of a store. The exit status is 1 if anything was damaged or missing.

    Args:
        store: The store's directory or URL.
        repair: Keep every clip that matches its checksum, and quarantine the rest, so that the
            next extraction recomputes them. Superseded copies of valid clips are deleted.
    """
    results = verify_store(store, repair=repair)
    for result in results:
        _print_result(result)
    failures = [result for result in results if not result.is_valid]
    is_repairable = any(result.is_repairable for result in failures)
    if is_repairable and repair:
        print("Every valid clip was kept. Extract again to recompute any that are missing.")
    elif is_repairable:
        print(
            "If this store is a copy, finish copying it. "
            "Otherwise --repair keeps the valid clips and quarantines the rest."
        )
    return bool(failures)


def _print_result(result: VerificationResult) -> None:
    counts = f"{result.valid_count:,} valid, {len(result.corrupt_clips):,} damaged"
    faults = f", {len(result.file_errors):,} file errors" if result.file_errors else ""
    print(f"{result.feature}: {counts}, {result.superseded_count:,} superseded{faults}")
    for name, cause in [*result.file_errors.items(), *result.corrupt_clips.items()]:
        print(f"  {name}: {cause}")
    if result.quarantine_directory:
        print(f"  Unverified data is quarantined in {result.quarantine_directory}")
