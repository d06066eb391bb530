"""The messages between the driver and its workers. This module imports neither Ray nor torch."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Literal

from quant.config.catalog import method_info
from quant.config.trial import Trial

SESSION = "quant.runtime.session:Session"
Call = Literal["check", "write", "run", "help", "screen", "race", "forecast", "validate"]
Fault = Literal["input", "node", "error", "crash", "timeout", "memory", "unwanted"]


@dataclass(frozen=True)
class Hardware:
    """A stored row is reused only if these columns match, as well as its `trial_id`."""

    device_name: str
    torch_version: str
    transformers_version: str
    torchao_version: str

    @property
    def libraries(self) -> str:
        """Lists the libraries' versions for a message."""
        versions = {name: value for name, value in vars(self).items() if name != "device_name"}
        return ", ".join(f"{name.removesuffix('_version')} {value}" for name, value in versions.items())


@dataclass(frozen=True)
class WorkerSetup:
    """What a worker is told before it imports torch."""

    device: str
    session: str = SESSION
    threads: int | None = None
    """With None, the libraries choose the number themselves."""
    cache_bytes: int | None = None
    device_share: float = 1.0
    """The share of its GPU that the worker holds."""
    joined: bool = False
    """Whether there may be other nodes, with caches of their own."""
    environment: dict[str, str] = field(default_factory=dict, repr=False)
    """These environment variables replace the node's own values."""
    defaults: dict[str, str] = field(default_factory=dict, repr=False)
    """Environment variables that are set only where the node has none."""


@dataclass(frozen=True)
class WorkerInfo:
    """Where a worker runs."""

    hardware: Hardware
    host: str
    pid: int
    threads: int
    node_id: str = ""
    gpu_id: str | None = None
    device_memory_bytes: int | None = None
    stderr_path: str = ""
    """This file on the worker's node gets the output that bypasses Python, such as that of a crash."""

    @property
    def node(self) -> str:
        """The `node` column. Several Ray nodes can share a host name, so part of Ray's id follows it."""
        return f"{self.host}/{self.node_id[:8]}" if self.node_id else self.host

    @property
    def kind(self) -> tuple[Hardware, int]:
        """Workers of one kind round alike, and so can share a task."""
        return self.hardware, self.threads


@dataclass
class Outcome:
    """How one attempt at a task ended."""

    value: Any = None
    fault: Fault | None = None
    error: str | None = None
    seconds: float | None = None
    log: str = ""
    worker: WorkerInfo | None = None
    shared: bool = False
    """Whether other workers may have used the device meanwhile."""
    helped_seconds: float = 0.0
    """The time that other workers spent on the same task."""


@dataclass(eq=False)
class Task:
    """The dispatcher's unit of work, which is one call of a worker's session."""

    call: Call
    trial: Trial
    """This trial names the model and the dataset. A task about several trials holds one of them here."""
    done: Callable[["Task", Outcome], None]
    """The driver calls this once, after the last attempt. It may submit more tasks."""
    arguments: tuple[Any, ...] = ()
    cost: float = 1.0
    """The task is expected to take this many seconds. Only the ratios between tasks affect the order."""
    fit_key: Hashable | None = None
    """Tasks of one model with the same key are siblings, which are cheaper to fit together on one worker."""
    follows: WorkerInfo | None = None
    """The worker that already holds this trial's fit."""
    wanted: Callable[["Task", WorkerInfo], bool] | None = None
    """This is asked just before the task is handed out. If it says no, the task ends with the fault `unwanted`."""
    attempts: int = 0
    resumed: int = 0
    """So many attempts died after they had finished pieces, and do not count against `resources.retries`."""

    @property
    def divisible(self) -> bool:
        """Whether other workers can help with it. They would only repeat the work of another's code or program."""
        info = method_info(self.trial.method.method)
        ours = not (info.plugin or info.program or self.trial.method.path) and self.trial.model.kind == "text"
        return self.call in ("write", "forecast") or (ours and self.call in ("run", "race", "validate"))

    @property
    def model(self) -> tuple[str, str]:
        """Identifies the model that a worker must load for this task."""
        return self.trial.model.fingerprint, self.trial.dtype
