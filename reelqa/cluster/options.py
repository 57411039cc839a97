"""Where work runs."""

from dataclasses import dataclass

from reelqa.util.errors import ReelqaError, require_declared_types, require_positive


@dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    workers: int | None = None
    """Worker processes, or SLURM jobs. Default: one per GPU, else per core. 0 works in-process."""
    scheduler: str | None = None
    """Address of a running Dask scheduler. Its workers must reach the clips and the store."""
    slurm_partition: str | None = None
    """Start the workers as SLURM jobs in this partition."""
    slurm_minutes: int = 240
    """Wall time of each job. Workers retire before it ends and are replaced."""
    slurm_cores: int = 8
    """Cores for each job."""
    slurm_memory: str = "16GB"
    """Memory for each job."""
    slurm_gpu: bool = True
    """Each job asks for one GPU. With --no-slurm-gpu, it asks for none."""
    slurm_interface: str | None = None
    """The network interface between the nodes, such as ib0."""
    slurm_directives: tuple[str, ...] = ()
    """Further sbatch options, without their dashes, such as account=lab or gres=gpu:h100:1."""

    def __post_init__(self) -> None:
        require_declared_types(self)
        require_positive(slurm_minutes=self.slurm_minutes, slurm_cores=self.slurm_cores)
        if self.workers is not None and self.workers < 0:
            raise ReelqaError(f"--workers must be 0 or more, not {self.workers}")
        if self.scheduler and (self.workers is not None or self.slurm_partition):
            raise ReelqaError("--scheduler joins a cluster as it is; leave out --workers and SLURM")
        if self.slurm_partition and not self.workers:
            raise ReelqaError("--slurm-partition needs --workers, the number of jobs")
