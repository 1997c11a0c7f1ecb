"""Find this process's rank among the workers that torchrun, accelerate or Slurm launched."""

import os
import uuid
from dataclasses import dataclass, replace

from ..errors import AltiError


@dataclass(frozen=True)
class Worker:
    """One process of a launch. Of the shards, it explains every `count`-th, starting at `rank`."""

    rank: int
    count: int
    run: str  # the same for every worker of one launch
    local_rank: int | None = None

    @classmethod
    def from_environment(cls) -> "Worker":
        """Read this worker's rank as torchrun and accelerate set it, or else Slurm's srun."""
        get = os.environ.get
        # A batch script has Slurm's variables too, though only srun starts a task for each.
        in_step = "SLURM_STEP_ID" in os.environ or get("ENVIRONMENT") != "BATCH"
        try:
            if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
                rank, count, local = get("RANK"), get("WORLD_SIZE"), get("LOCAL_RANK")
                launch = ["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"]
            elif "SLURM_PROCID" in os.environ and in_step:
                rank, count, local = get("SLURM_PROCID"), get("SLURM_NTASKS"), get("SLURM_LOCALID")
                launch = ["SLURM_JOB_ID", "SLURM_STEP_ID"]
            else:
                rank, count, local, launch = "0", "1", None, []
            run = " ".join([str(count), *(get(name, "") for name in launch)])
            worker = cls(int(rank or 0), int(count or 1), run, int(local) if local else None)
            if not 0 <= worker.rank < worker.count:
                raise ValueError(rank)
        except ValueError:
            raise AltiError(
                f"The environment names worker {rank!r} of {count!r}. Set RANK below WORLD_SIZE, "
                "or unset both."
            ) from None
        if worker.count == 1:  # A lone worker shares its launch with no other process.
            return replace(worker, run=uuid.uuid4().hex)
        return worker
