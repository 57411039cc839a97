"""Workers as SLURM jobs."""

import logging
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dask_jobqueue import SLURMCluster

from reelqa.cluster.options import ClusterOptions
from reelqa.util.errors import AbortedError, ReelqaError
from reelqa.util.files import generate_unique_name
from reelqa.util.process_resources import OPENMP_VARIABLE, THREADS_VARIABLE, get_thread_count

logger = logging.getLogger(__name__)

_LOG_DIRECTORY = "reelqa-slurm-logs"
_POLL_SECONDS = 15
_MAX_STARTUP_ATTEMPTS = 3
_GPU_DIRECTIVE = re.compile(r"--gpus|--(gres|tres-per-task)[= ].*\b(gpu|shard|mps)\b")


class SlurmJobs:
    """Keeps a number of jobs in the queue.

    Dask's adaptive scaling would neither report a job that SLURM refuses nor replace one that
    ends before its worker connects.
    """

    def __init__(self, cluster: SLURMCluster, count: int) -> None:
        self.cluster = cluster
        self._target_count = count
        self._name = f"reelqa-{generate_unique_name()}"
        self._submitted_count = 0
        self._unconnected_count = 0
        self._poll_time = float("-inf")
        self._last_error = ""

    def replenish(self, connected_count: int) -> None:
        if connected_count:
            self._unconnected_count = 0
        if (
            connected_count >= self._target_count
            or time.monotonic() - self._poll_time < _POLL_SECONDS
        ):
            return
        self._poll_time = time.monotonic()
        try:
            queued = self._run_command(
                "squeue", "--all", "--noheader", "--format=%i", "--name"
            ).split()
            for _ in range(self._target_count - len(queued)):
                self._submit()
        except subprocess.CalledProcessError as error:
            message = f"{error.cmd[0]} failed: {' '.join(error.stderr.split())}"
            if not self._submitted_count:
                raise ReelqaError(message) from None
            if message != self._last_error:  # a transient SLURM failure must not end the run
                logger.warning(f"{message}; trying again every {_POLL_SECONDS} s")
            self._last_error = message

    def _submit(self) -> None:
        if self._unconnected_count >= _MAX_STARTUP_ATTEMPTS * self._target_count:
            raise AbortedError(
                f"SLURM jobs keep ending before their workers connect; see {_LOG_DIRECTORY}, and "
                "--slurm-interface if they cannot reach this machine"
            )
        spec = self.cluster.new_spec
        worker = f"{self._name}-{self._submitted_count}"
        job = spec["cls"](self.cluster.scheduler_address, name=worker, **spec["options"])
        self._run_command("sbatch", "--job-name", script=job.job_script())
        self._submitted_count += 1
        self._unconnected_count += 1

    def cancel(self) -> None:
        if self._submitted_count:  # if scancel fails, workers exit on losing the scheduler
            subprocess.run(["scancel", "--name", self._name], capture_output=True, check=False)

    def _run_command(self, *command: str, script: str = "") -> str:
        """Run a command whose last option takes the jobs' name."""
        return subprocess.run(
            [*command, self._name], input=script, capture_output=True, text=True, check=True
        ).stdout


def _build_directives(options: ClusterOptions) -> list[str]:
    """Return the user's directives, plus a request for one GPU unless they include one.

    sbatch keeps only the last --gres, so the GPU is appended to the user's --gres if there is one.
    """
    directives = [f"--{directive.lstrip('-')}" for directive in options.slurm_directives]
    if not options.slurm_gpu or any(map(_GPU_DIRECTIVE.match, directives)):
        return directives
    for index in reversed(range(len(directives))):
        if re.match(r"--gres[= ]", directives[index]):
            directives[index] += ",gpu:1"
            return directives
    return [*directives, "--gres=gpu:1"]


@contextmanager
def start_slurm_jobs(options: ClusterOptions) -> Iterator[SlurmJobs]:
    if not shutil.which("sbatch"):
        raise ReelqaError("--slurm-partition needs SLURM's sbatch, which is not on the PATH")
    seconds = 60 * options.slurm_minutes
    margin = min(600, seconds // 4)
    # Like their logs, the jobs' TLS keys must be on a file system that the nodes share.
    log_directory = Path(_LOG_DIRECTORY).absolute()
    log_directory.mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix="keys-", dir=log_directory) as key_directory,
        SLURMCluster(
            queue=options.slurm_partition,
            cores=1,
            processes=1,
            job_cpu=options.slurm_cores,
            memory=options.slurm_memory,
            walltime=str(options.slurm_minutes),
            interface=options.slurm_interface,
            job_extra_directives=_build_directives(options),
            job_script_prologue=[
                f"export {THREADS_VARIABLE}={options.slurm_cores}",
                f"export {OPENMP_VARIABLE}={get_thread_count(options.slurm_cores)}",
                "export MALLOC_ARENA_MAX=1",  # as for local workers
                "export DASK_DISTRIBUTED__WORKER__DAEMON=False",  # training starts processes
            ],
            worker_extra_args=f"--lifetime {seconds - margin}s --lifetime-stagger {margin // 2}s "
            "--memory-limit 0 --no-dashboard --dashboard-address 127.0.0.1:0".split(),
            log_directory=_LOG_DIRECTORY,
            security=True,
            shared_temp_directory=key_directory,
            scheduler_options={"dashboard_address": "127.0.0.1:0"},
            silence_logs="critical",
        ) as cluster,
    ):
        jobs = SlurmJobs(cluster, options.workers or 1)
        try:
            yield jobs
        finally:
            jobs.cancel()
            # Closing these at garbage collection would warn that their directory is missing.
            for key in ("ca_file", "cert", "key"):
                if file := getattr(cluster, f"_job_{key}", None):
                    file.close()
