"""Opens this machine or a cluster as a run would, and checks its nodes and their devices."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace

from orchestrator.cluster import joined
from orchestrator.cluster.cluster import Cluster
from orchestrator.dispatch.interrupts import Interrupts
from orchestrator.dispatch.worker import Worker
from orchestrator.doctor.devices import Course, Rounds
from orchestrator.doctor.findings import Finding, Report
from orchestrator.doctor.node import check_node
from orchestrator.options import RunOptions
from orchestrator.planning.machine import Node
from orchestrator.planning.plan import Plan
from orchestrator.spec import Resources, SweepSpec
from quant.errors import DeviceError

SESSION = "quant.checkup:Checkup"
_LEAST_NODE_SECONDS = 90.0  # `nvidia-smi` gets 60


def examine(report: Report, options: RunOptions, timeout: float, say: Callable[[str], None]) -> None:
    """Fills in the report as it goes, so that an interrupted one holds what was found."""
    with Interrupts() as interrupts, ExitStack() as stack:
        try:
            cluster = _cluster(options, stack, Resources())
        except DeviceError:  # `nvidia-smi` fails here, or no node has room. The report will say so
            stack.close()
            cluster = _cluster(replace(options, wait=True), stack, Resources(device="cpu"))
        interrupts.install()
        say(f"Checking {'this machine' if cluster.local else 'the cluster'}, which takes a few minutes.")
        _check_nodes(cluster, max(timeout, _LEAST_NODE_SECONDS), report)
        nodes = cluster.nodes()
        if not cluster.usable(nodes):
            report.add("the cluster", Finding("workers", "unchecked", cluster.unmet(nodes)))
        elif options.in_process:
            _check_here(cluster, report, say)
        else:
            try:
                cluster.start_ray(max(1, int(nodes[0].gpus)))
            except DeviceError as error:
                return report.add(nodes[0].name, Finding("Ray", "failed", str(error)))
            interrupts.install()
            Rounds(cluster, timeout, report, say).run(interrupts)


def _cluster(options: RunOptions, stack: ExitStack, resources: Resources) -> Cluster:
    """That of a sweep without trials."""
    spec = SweepSpec.model_construct(models=(), datasets=(), methods=(), resources=resources)
    return Cluster(Plan(spec, [], {}), options, stack, lambda _: None)


def _check_nodes(cluster: Cluster, seconds: float, report: Report) -> None:
    nodes = cluster.nodes()
    answers: Iterable[tuple[Node, list[Finding] | str]] = (
        [(nodes[0], check_node())] if cluster.local else joined.ask_each(nodes, check_node, seconds=seconds)
    )
    for node, answer in answers:
        report.add(node.name, *([Finding("node", "failed", answer)] if isinstance(answer, str) else answer))
    libraries = {
        each.detail for found in report.places.values() for each in found if each.check == "libraries"
    }
    if len(libraries) > 1:
        report.add("the cluster", Finding("libraries", "warning", "the nodes' libraries differ"))


def _check_here(cluster: Cluster, report: Report, say: Callable[[str], None]) -> None:
    """Checks the first device in this process, where nothing guards against a crash or a hang."""
    (node,), worker = cluster.nodes(), Worker()
    if (started := worker.start(cluster.setup(node), on_ray=False)).fault:
        return report.add(node.name, Finding("worker", "failed", str(started.error), started.log))
    course = Course(f"{node.name}, {'first GPU' if cluster.device == 'cuda' else 'CPU'}", report, say)
    while course.left:
        course.record(worker.ask("check", course.left[0]))
