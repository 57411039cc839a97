"""Peak memory and time of any command and the processes that it starts.

python -m benchmarks.memory reelqa extract ...
"""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil


def measure(command, **options):
    """Return the seconds, the command's own peak bytes, and the largest peak of a child."""
    start_time, peaks = time.perf_counter(), {}
    process = subprocess.Popen(list(map(str, command)), **options)
    while process.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):
            for pid in (process.pid, *(c.pid for c in psutil.Process(process.pid).children(True))):
                status = Path(f"/proc/{pid}/status").read_text()
                peaks[pid] = 1024 * int(status.split("VmHWM:")[1].split()[0])
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return (
        time.perf_counter() - start_time,
        peaks.pop(process.pid, 0),
        max(peaks.values(), default=0),
    )


if __name__ == "__main__":
    seconds, parent_peak, child_peak = measure(sys.argv[1:])
    print(f"{seconds:.1f} s; peak {parent_peak / 1e9:.2f} GB")
    print(f"The largest child's peak is {child_peak / 1e9:.2f} GB")
