"""Joining a Ray cluster that someone else runs. None of its settings are changed."""

import contextlib
import importlib.util
import json
import logging
import os
import socket
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.cluster.embedded import environment, silenced_ray
from orchestrator.planning.machine import Machine, Node, this_machine
from quant.config.model import ResolvedModel
from quant.errors import DeviceError, InputError

T = TypeVar("T")
_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # set by `ray job submit`
_CONNECT_SECONDS = 5
_PROBE_SECONDS = 60


def refuse_job_folder(results: Path) -> None:
    """Refuses results in the working folder of `ray job submit`, which is a copy that Ray deletes."""
    if "runtime_resources" in (parts := results.resolve().parts) and "working_dir_files" in parts:
        raise InputError(
            f"--results {results} is inside the Ray job's temporary folder, which is deleted with the job; "
            "give an absolute path on a disk of the head node that lasts"
        )


def joined_address(given: str | None) -> str | None:
    """The address of the cluster to join, or None for a private one."""
    address = given or os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


@contextlib.contextmanager
def joined_ray(address: str, modules: Collection[str]) -> Iterator[None]:
    """Connects, and sends the packages of these modules to nodes that lack them."""
    _check_reachable(address)
    import ray

    paths = sorted({path for module in modules for path in _package_paths(module)})
    job = json.loads(os.environ.get(_JOB_CONFIG, "{}")).get("runtime_env") or {}
    # A job's own modules are kept. Ray refuses to merge the two lists itself.
    merging = {"RAY_OVERRIDE_JOB_RUNTIME_ENV": "1"} if job.get("py_modules") else {}
    # Ray applies .gitignore to what it uploads, and that of a virtual environment ignores everything.
    with silenced_ray(), contextlib.ExitStack() as stack:
        stack.callback(ray.shutdown)
        with environment({**merging, "RAY_RUNTIME_ENV_IGNORE_GITIGNORE": "1"}):
            try:
                ray.init(
                    address=address,
                    runtime_env={"py_modules": [*paths, *job.get("py_modules", ())]},
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                )
            except Exception as error:
                raise InputError(
                    f"cannot join the Ray cluster at {address}: {_join_advice(error)}"
                ) from error
        yield


def _join_advice(error: Exception) -> str:
    cause = " ".join(str(error).split())[:500]
    if "auth" in f"{type(error).__name__} {cause}".lower():
        return "it requires a token. Set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH"
    if "No node info found" in cause:
        return "this machine is none of its nodes. Add it first: ray start --address HOST:PORT --num-cpus 0"
    return cause


def _check_reachable(address: str) -> None:
    """Refuses a dead address at once, because Ray itself would keep trying it for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal():
        raise InputError(
            f"the Ray address {address!r} is not HOST:PORT or auto. Run on a node of the cluster with the "
            "head's address (port 6379 unless it was changed), or from outside through `ray job submit`"
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, OverflowError, UnicodeError) as error:
        raise InputError(f"no Ray cluster answers at {address}: {error}") from None


def _package_paths(module: str) -> list[str]:
    spec = importlib.util.find_spec(module.partition(".")[0])
    assert spec is not None
    return list(spec.submodule_search_locations or [str(spec.origin)])


def alive_nodes() -> list[Node]:
    """The cluster's nodes as they are now."""
    import ray

    return [_node(entry) for entry in ray.nodes() if entry["Alive"]]


def _node(entry: dict[str, Any]) -> Node:
    resources = entry["Resources"]
    return Node(
        name=f"{entry['NodeManagerHostname']}/{entry['NodeID'][:8]}",
        cpus=resources.get("CPU", 0),
        gpus=resources.get("GPU", 0),
        memory_bytes=resources.get("memory", 0) + resources.get("object_store_memory", 0),
        id=entry["NodeID"],
        accelerators={name.partition(":")[2] for name in resources if name.startswith("accelerator_type:")},
    )


def _probe(with_gpus: bool, models: Collection[ResolvedModel]) -> Machine | str:
    try:
        return this_machine(with_gpus, models)
    except (ImportError, DeviceError) as error:
        return str(error)


def probe(nodes: Collection[Node], with_gpus: bool, models: Collection[ResolvedModel] = ()) -> list[str]:
    """Fills in each node's `machine`, so that stored rows are found before any worker starts, and returns warnings."""
    warnings = []
    for node, answer in ask_each(nodes, _probe, with_gpus, models):
        if isinstance(answer, Machine):
            node.machine = answer
        else:
            warnings.append(f"cannot inspect the node {node.name}: {answer}")
    return warnings


def on_node(node: Node) -> Any:
    """The `scheduling_strategy` of a task or an actor that must run on this node."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(node.id, soft=False)


def on_this_node() -> Any:
    """The same for the caller's node."""
    import ray

    return on_node(Node("", 0, 0, 0, ray.get_runtime_context().get_node_id()))


def ask_each(
    nodes: Collection[Node], function: Callable[..., T], *arguments: Any, seconds: float = _PROBE_SECONDS
) -> Iterator[tuple[Node, T | str]]:
    """Calls a function on all the nodes at once, however busy. Gives each node's answer, or why there is none."""
    import ray

    task = ray.remote(num_cpus=0, max_retries=0)(function)
    asked = {task.options(scheduling_strategy=on_node(node)).remote(*arguments): node for node in nodes}
    answered = ray.wait(list(asked), num_returns=len(asked), timeout=seconds)[0] if asked else []
    for reference, node in asked.items():
        try:
            answer = ray.get(reference) if reference in answered else "it does not answer"
        except ray.exceptions.RayError as error:
            answer = str(error).strip().splitlines()[-1]
        yield node, answer
