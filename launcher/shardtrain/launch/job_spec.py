"""What a launch needs to know about a job."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Job:
    target: str
    """As `module:function`. Each rank calls `function(payload, rank)`."""
    payload: Any
    world_size: int
    device: str
    """`cpu` or `cuda`."""
    log_file: Path
    timeout: float = 600.0
    """Seconds that a rank may go without a heartbeat."""
    max_restarts: int = 0
    fingerprint: Mapping[str, str] = field(default_factory=dict)
    """Named values that must be the same on all ranks that torchrun or srun started."""
    imports_from_cwd: bool = True
    """Off for a job with no code of the user's, because the working folder may be a stranger's run."""
    preload: tuple[str, ...] = ()
    """Installed modules that the ranks need. The fork server imports them once for all ranks and jobs."""
    main_objects: Mapping[str, Any] = field(default_factory=dict)
    """What the ranks need of the caller's `__main__`, by name. Forked ranks get copies, classes included."""
