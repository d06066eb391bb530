"""Whether the nodes' disks have room for a sweep's downloads, calibration statistics and quantized weights."""

from collections.abc import Sequence

from orchestrator.planning.machine import Machine, Node
from orchestrator.planning.sizing import stored_bytes
from orchestrator.text import gigabytes, shorten
from quant.config.trial import Trial
from quant.errors import DeviceError

_NODES_NAMED = 3
_MORE = "the same holds for {} more nodes"


def statistics_bytes(trial: Trial) -> int:
    """Returns the size of the float32 Hessians that a trial keeps on disk. Each shares a square with its factor."""
    shape, method = trial.model.shape, trial.method
    # Sequential statistics depend on the trial's own codes, so no other trial could use them. Budgets need both.
    own = method.sequential and not (method.target_bits or method.target_mb or method.fold_scales)
    if shape is None or not method.needs_hessians or own:
        return 0
    # Attention has two distinct inputs, and so has an MLP. The Hessians of experts are not kept.
    block = 2 * shape.hidden**2 + (shape.experts == 1) * (shape.hidden**2 + shape.intermediate**2)
    return 4 * shape.blocks * block


def check_disk(nodes: Sequence[Node], trials: Sequence[Trial]) -> list[str]:
    """Refuses weights that no node has room to download, and returns warnings."""
    known = [(node.name, node.machine) for node in nodes if node.machine]
    full = [found for name, machine in known if (found := _download_problem(name, machine, trials))]
    if full and len(full) == len(nodes):
        raise DeviceError(full[0])
    tight = [found for name, machine in known if (found := _statistics_problem(name, machine, trials))]
    return shorten(full, _NODES_NAMED, _MORE) + shorten(tight, _NODES_NAMED, _MORE)


def _downloads(machine: Machine, trials: Sequence[Trial]) -> dict[str, int]:
    """Returns the bytes to download by the model's label. Two labels of one checkpoint count once."""
    labels = {trial.model.fingerprint: trial.model.name for trial in trials}
    return {label: size for key, label in labels.items() if (size := machine.downloads.get(key))}


def _download_problem(node: str, machine: Machine, trials: Sequence[Trial]) -> str | None:
    downloads = _downloads(machine, trials)
    if machine.hub is None or sum(downloads.values()) <= machine.hub.free_bytes:
        return None
    return (
        f"{node} has yet to download {gigabytes(sum(downloads.values()))} of weights ({', '.join(downloads)}), "
        f"and {machine.hub.path} has {gigabytes(machine.hub.free_bytes)} free; make room, or set "
        "HF_HUB_CACHE to a folder on a larger disk"
    )


def _statistics_problem(node: str, machine: Machine, trials: Sequence[Trial]) -> str | None:
    """Checks only the largest statistics, because a node works through one model after another."""
    disk, largest = (
        machine.statistics,
        max(trials, key=lambda trial: (statistics_bytes(trial), stored_bytes(trial))),
    )
    if disk is None:
        return None
    shared = machine.hub is not None and machine.hub.volume == disk.volume
    downloads = sum(_downloads(machine, trials).values()) if shared else 0
    room = max(0, disk.free_bytes - downloads)
    weights = stored_bytes(largest) * (1 + bool(largest.method.tune)) * (largest.calibration is not None)
    if statistics_bytes(largest) + weights <= room:
        return None
    if statistics_bytes(largest) <= room:
        return (
            f"{disk.path} on {node} has no room for {gigabytes(weights)} of {largest.model.name}'s quantized weights "
            "beside its statistics, so trials will not share them, and an export will make them again; set "
            "QUANTSWEEP_CACHE to a folder on a larger disk"
        )
    return (
        f"the calibration statistics of {largest.model.name} take {gigabytes(statistics_bytes(largest))}, and "
        f"{disk.path} on {node} has room for {gigabytes(room)}{' after the downloads' if downloads else ''}, "
        "so each trial will work them out again; set QUANTSWEEP_CACHE to a folder on a larger disk"
    )
