"""The nodes that one run's trials go to. Ray is started or joined only when it is needed."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.cluster import joined
from orchestrator.cluster.embedded import embedded_ray
from orchestrator.options import RunOptions
from orchestrator.planning import disk, sizing, streaming
from orchestrator.planning.dtypes import lacks_bfloat16
from orchestrator.planning.machine import Node, local_node
from orchestrator.planning.plan import Plan
from orchestrator.planning.workload import LARGEST_CREW
from orchestrator.tasks import SESSION, Hardware, WorkerSetup
from orchestrator.text import count
from quant.config.catalog import method_info
from quant.config.hardware import cpu_name, library_versions
from quant.config.trial import Trial
from quant.errors import DeviceError, InputError

_FORWARDED = ("HF_TOKEN", "HF_HUB_OFFLINE", "QUANTSWEEP_WEIGHTS_GB")


class Cluster:
    """This machine or a joined cluster, with its device, its hardware and each worker's share of it."""

    def __init__(
        self, plan: Plan, options: RunOptions, stack: ExitStack, warn: Callable[[str], None]
    ) -> None:
        self.plan, self.options, self._stack, self._warn = plan, options, stack, warn
        self._limit = 1 if options.in_process else options.workers or sys.maxsize
        resources = plan.spec.resources
        self.address = None if options.in_process else joined.joined_address(options.address)
        connected = not options.in_process and "ray" in sys.modules and sys.modules["ray"].is_initialized()
        if connected and options.address:
            raise InputError(
                "this process is connected to Ray already; leave out the address to use that cluster"
            )
        self.local = not (self.address or connected)
        if self.address and not connected:
            stack.enter_context(joined.joined_ray(self.address, _modules(plan, options)))
        self._nodes = (
            [local_node(resources.device != "cpu", plan.models)] if self.local else joined.alive_nodes()
        )
        self.device = sizing.choose_device(resources, self._nodes, options.wait and not self.local)
        self.trials = plan.trials(self.device)
        self.request = sizing.make_request(resources, self.device, self._nodes, self.trials, options.workers)
        self.hardware: set[Hardware] = set()
        """What rows made here would be measured on, as far as is known before a worker starts."""
        if self.local:
            self._fit_to_this_machine()
        else:
            self._survey()
        for node in self.usable(self._nodes):
            self.hardware |= node.machine.hardware(self.device) if node.machine else set()
        if any(map(lacks_bfloat16, self.device_names)):  # the GPUs are known only now
            self.trials = plan.trials(self.device, self.device_names)
        if len(names := self.device_names) > 1:
            advice = "; resources.accelerator_type picks one" if self.device == "cuda" else ""
            warn(f"the devices differ ({', '.join(names)}), and each kind gets tables of its own{advice}")

    def _fit_to_this_machine(self) -> None:
        node, request, workers = self._nodes[0], self.request, self.options.workers
        if self.device == "cuda" and not node.gpus:
            raise DeviceError(
                f"the spec asks for a GPU, and nvidia-smi shows none on {node.name}; "
                "set resources.device to cpu or auto, or join a cluster with --address"
            )
        if self.device == "cpu" and request.gpus:
            node.gpus = workers or min(4, node.cpus)  # logical ones
        if request.cpus > node.cpus:
            raise DeviceError(f"resources.cpus is {request.cpus}, and {node.name} has {node.cpus:g} cores")
        if workers and not request.gpus:
            node.cpus = max(node.cpus, workers * request.cpus)
        if request.accelerator_type:
            node.accelerators = {request.accelerator_type}  # checked once Ray has named the GPUs

    def _survey(self) -> None:
        if not self.usable(self._nodes) and not self.options.wait:
            raise DeviceError(f"{self.unmet(self._nodes)}; with --wait, the run waits for such a node")
        for warning in joined.probe(self.usable(self._nodes), self.device == "cuda", self.plan.models):
            self._warn(warning)

    def usable(self, nodes: Sequence[Node]) -> list[Node]:
        """The nodes that have room for a worker."""
        return [node for node in nodes if self.request.slots(node)]

    def unmet(self, nodes: Sequence[Node]) -> str:
        """Says that no node has room for a worker, and what the nodes do have."""
        kinds = sorted({kind for node in nodes for kind in node.accelerators})
        cpus, gpus = sum(node.cpus for node in nodes), sum(node.gpus for node in nodes)
        return (
            f"a worker needs {self.request}, and no node has that: there are {cpus:g} CPUs and {gpus:g} GPUs"
            f"{' (' + ', '.join(kinds) + ')' if kinds else ''} on {count(len(nodes), 'node')}"
        )

    def nodes(self) -> list[Node]:
        """The nodes as they are now."""
        return self._nodes if self.local else joined.alive_nodes()

    def workers_on(self, node: Node) -> int:
        """The most workers that this run puts on a node."""
        return min(self.request.slots(node), self._limit)

    def fallback_hardware(self) -> Hardware:
        """Returns the hardware to record in the row of a trial that no worker took."""
        unknown = Hardware(cpu_name() if self.device == "cpu" else "cuda", **library_versions())
        return min(self.hardware, key=repr, default=unknown)

    @property
    def device_names(self) -> list[str]:
        return sorted({hardware.device_name for hardware in self.hardware})

    @property
    def gpu_sizes(self) -> list[int]:
        """Lists the memory of each GPU that workers may get, or nothing if that of any is unknown."""
        return sizing.gpu_sizes(self.usable(self._nodes)) if self.device == "cuda" else []

    def crew(self, trials: Sequence[Trial]) -> int:
        """How many workers share these trials' tasks. It is 0 if the trials keep them all busy by themselves.

        Most of a search with a goal is one task after another. A sweep's trials are shared only among GPUs.
        """
        room = min(sum(map(self.workers_on, self._nodes)), self.options.workers or LARGEST_CREW)
        if (search := self.plan.spec.search) and search.has_goal and self.options.trial_keys is None:
            side_by_side = len({(trial.model.name, trial.dataset.name) for trial in trials})
        else:
            side_by_side = len(trials) if self.request.gpus else room
        return room if side_by_side < room and self.options.session == SESSION else 0

    def start(self, trials: Sequence[Trial]) -> None:
        """Checks that the trials' models fit, and starts a private Ray if this run needs one."""
        self._limit = min(self._limit, max(1, len(trials), self.crew(trials)))
        workers = {node.id: self.workers_on(node) for node in self._nodes}
        warnings = sizing.check_fit(self.request, workers, self._nodes, trials)
        room = min(self.gpu_sizes) * self.request.gpus if self.gpu_sizes else None
        warnings += streaming.crawl_warnings(trials, self.device_names, room)
        for warning in warnings + disk.check_disk(self.usable(self._nodes), trials):
            self._warn(warning)
        self.start_ray(max(workers.values(), default=0))

    def start_ray(self, workers: int) -> None:
        """Starts a private Ray for so many workers, unless this run joins a cluster or stays in this process."""
        if not self.local or self.options.in_process:
            return
        node = self._nodes[0]
        # Ray starts an idle process for each of its CPUs, so it is told of one for each worker.
        self._stack.enter_context(
            embedded_ray(workers, int(node.gpus) if self.request.gpus else 0, self.device == "cpu")
        )
        if self.request.accelerator_type:
            named = [replace(node, accelerators=seen.accelerators) for seen in joined.alive_nodes()]
            if not self.usable(named):
                raise DeviceError(self.unmet(named))

    def actor_options(self) -> dict[str, Any]:
        """What Ray reserves for a worker."""
        cpus = 1 if self.local else self.request.cpus
        return {
            "num_cpus": cpus,
            "num_gpus": self.request.gpus,
            "accelerator_type": self.request.accelerator_type,
        }

    def setup(self, node: Node) -> WorkerSetup:
        """Returns a worker's settings. Tokens are sent this way because Ray writes runtime environments to its logs."""
        return WorkerSetup(
            self.device,
            self.options.session,
            threads=None if self.options.in_process else self.request.threads(node),
            cache_bytes=sizing.cache_bytes(node, self.workers_on(node), self.trials) if self.trials else None,
            device_share=self.request.gpus if self.device == "cuda" else 1.0,
            joined=not self.local,
            environment={"HOME": str(Path.home())} if self.local and not self.options.in_process else {},
            defaults={name: os.environ[name] for name in _FORWARDED if name in os.environ},
        )

    def __str__(self) -> str:
        names = ", ".join(self.device_names)
        device = ("CUDA" if self.device == "cuda" else "the CPU") + (f" ({names})" if names else "")
        if self.options.in_process:
            return f"{device}, in this process"
        workers = min(sum(map(self.workers_on, self._nodes)), self._limit)
        place = "this machine" if self.local else count(len(self.usable(self._nodes)), "node")
        return f"{device}, with room for {count(workers, 'worker')} on {place}"


def _modules(plan: Plan, options: RunOptions) -> set[str]:
    classes = {method_info(method.method).implementation for _, _, method in plan.combinations}
    own = {"quant", "orchestrator", "quantsweep"}  # a plug-in may import from quantsweep
    return {name.partition(":")[0] for name in (*classes, options.session)} | own
