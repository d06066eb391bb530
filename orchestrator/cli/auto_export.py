"""The folder that `auto` fills: claiming it before the search, and writing, checking and announcing the pick."""

import math
import pkgutil
import shlex
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from orchestrator.auto.evidence import LEFT_COLUMNS, Evidence, kv_cache_of
from orchestrator.auto.family import Family
from orchestrator.auto.proposal import Proposal
from orchestrator.auto.request import Request
from orchestrator.auto.timing import undisturbed
from orchestrator.cli.common import print_table, say
from orchestrator.cli.export import export_row
from orchestrator.cli.verify import Findings, examine
from orchestrator.cluster.transfer import with_caches_of
from orchestrator.planning.machine import local_node
from orchestrator.planning.plan import make_plan
from orchestrator.query.labels import size_text
from orchestrator.query.runtimes import export_command
from orchestrator.text import count, printable
from quant.config.trial import digest
from quant.errors import FaultyExportError, InputError, QuantsweepError
from quant.export.card import append_section, read_card
from quant.export.family import gather, record
from quant.export.folder import check_empty, check_writable, staged
from quant.export.receipt import (
    CARD,
    Receipt,
    export_path,
    exports_in,
    layers_digest,
    read_receipt,
    write_receipt,
)
from quant.export.replacing import make_way
from quant.export.source import source_digest
from quant.targets.base import read_runs_on
from quant.targets.registry import CONTAINERS, RUNTIMES

_CHART = "kl-against-size.svg"
_OTHER = {
    "model": "of other weights, configuration or tokenizer",
    "data": "that was chosen on other data",
    "goal": "for another runtime, limit or effort",
}
# No file is smaller than 2 bits a weight, and a search for the lowest KL fills its limit up to at least 8.
_LEAST_BYTES_PER_WEIGHT, _FILLED_BYTES_PER_WEIGHT = 0.25, 1.0


@dataclass(frozen=True)
class Destination:
    """A folder that is empty, or that holds what the same command wrote before."""

    folder: Path
    search: dict[str, str]
    """Hashes of the command's model, data and goal."""
    results: str
    device: str | None
    trust_remote_code: bool
    distinct_name: bool = False
    address: str | None = None
    """That of the cluster on whose nodes the weights may lie."""

    @classmethod
    def claim(
        cls, folder: Path, proposal: Proposal, request: Request, results: str, device: str | None, trust: bool
    ) -> Self:
        """Refuses a folder that could not take the pick, whichever that will be. It writes nothing."""
        check_writable(folder)
        if Path(results).resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{folder} would hold the results too; give --out or --results another folder")
        plan = make_plan(proposal.spec)
        data = [
            (c.scored.fingerprint, c.calibration and c.calibration.fingerprint) for c in plan.corpora.values()
        ]
        goal = request.goal
        more = [*filter(None, [goal.max_bits]), *request.words]
        search = {
            "model": proposal.model.fingerprint,
            "data": digest(data),
            "goal": digest([goal.runtime, goal.max_size_mb, goal.max_kl, proposal.effort_name, *more]),
        }
        if (receipt := _receipt(folder)) and receipt.search:
            if changed := [text for key, text in _OTHER.items() if receipt.search.get(key) != search[key]]:
                raise InputError(
                    f"{folder} holds an export {changed[0]}; give --out another folder, or remove it"
                )
        elif not (
            (card := read_card(folder))
            and card.search == proposal.digest
            and (
                request.several  # whose card names no trial
                or any(t.trial_id == card.trial_id for device in ("cpu", "cuda") for t in plan.trials(device))
            )
        ):
            check_empty(folder)
            check_writable(folder, _least_bytes(proposal))
        return cls(folder, search, results, device, trust)

    def deliver(self, evidence: Evidence | Family, timing: bool) -> None:
        """Writes the pick unless the folder holds it, and announces it once it has passed its checks."""
        receipt, findings = _receipt(self.folder), None
        if receipt and (outdated := self._outdated(receipt, evidence)):
            say(f"Writing {self.folder} again. {outdated}")
        elif receipt:
            say(f"Checking {self.folder}.")
            findings = examine(self.folder, receipt, self.trust_remote_code)
            if findings.faults:
                say(f"Writing {self.folder} again. {' '.join(findings.faults)}")
        elif read_card(self.folder):
            say(f"Writing {self.folder} again. It has no receipt to check it by.")
        if not receipt or not findings or findings.faults:
            with with_caches_of(self.address):
                receipt, findings = self._write(evidence, receipt, timing)
        else:
            for warning in filter(None, (each.warning for each in receipt.members or [receipt])):
                say(f"warning: {warning}")
        _name_files(evidence, receipt)
        print_evidence(evidence)
        print(*map(printable, findings.checked), "", sep="\n")
        _print_file(evidence, self.folder, receipt)

    def _outdated(self, receipt: Receipt, evidence: Evidence | Family) -> str | None:
        picks = [member.finalists[0] for member in evidence.members]
        if receipt.source != source_digest(evidence.proposal.model):
            return "The model's chat template, or another file beside its weights, has changed."
        held = [(each.trial_id, each.layers) for each in receipt.members or [receipt]]
        if held != [(pick["trial_id"], layers_digest(pick)) for pick in picks]:
            return "It holds another pick than today's."
        if (
            self.distinct_name
            and not receipt.members
            and CONTAINERS[receipt.format].single_file
            and [Path(name).stem for name in receipt.weights] != [receipt.name]
        ):
            return "Its file has another name."
        return None

    def _write(
        self, evidence: Evidence | Family, old: Receipt | None, timing: bool
    ) -> tuple[Receipt, Findings]:
        """The folder's old files stay until the new ones have passed."""
        runtime, ours = evidence.proposal.candidates.goal.runtime, bool(old or read_card(self.folder))
        with staged(self.folder, replacing=ours) as staging:
            if isinstance(evidence, Family):
                parts = [staging / f".part-{number}" for number in range(len(evidence.members))]
                for member, part in zip(evidence.members, parts, strict=True):
                    write_receipt(part, self._export(member, part))
                receipt = gather(staging, parts)
            else:
                receipt = self._export(evidence, staging)
            receipt = receipt.model_copy(update={"search": self.search})
            say("Checking what was written.")
            findings = examine(staging, receipt, self.trust_remote_code)
            if findings.faults:
                commands = (
                    export_command(each.finalists[0], runtime, self.results) for each in evidence.members
                )
                raise FaultyExportError(
                    f"the pick's export failed its check, and was discarded. {' '.join(findings.faults)} "
                    f"To look at it: {' or '.join(map(str, commands))}"
                )
            if timing:
                self._time(evidence, staging, _paths(staging, receipt))
            receipt = record(staging, receipt, *_add_evidence(evidence, staging, receipt))
            if ours and (kept := make_way(self.folder, old, receipt)):
                say(f"The files that may have been edited are now in {kept}.")
        return receipt, findings

    def _export(self, evidence: Evidence, folder: Path) -> Receipt:
        """Returns the receipt with the limit that the pick must keep."""
        goal = evidence.proposal.candidates.goal
        format = RUNTIMES[goal.runtime].container
        where = self.results, evidence.finalists[0], folder, format, self.device
        export_row(*where, self.trust_remote_code, distinct_name=self.distinct_name)
        receipt, limit = read_receipt(folder), evidence.pick.max_size_mb or goal.max_size_mb
        assert receipt
        return receipt.model_copy(update={"limit_bytes": limit and round(limit * 1e6)})

    def _time(self, evidence: Evidence | Family, staging: Path, written: Mapping[str, Path]) -> None:
        """Times the files on the threads that scored them, if the runtime's program for that is there."""
        runtime = RUNTIMES[evidence.proposal.candidates.goal.runtime]
        container = CONTAINERS[runtime.container]
        if not runtime.timer or not (program := container.find_program(runtime.timer[0])):
            return
        say(f"Timing {count(len(evidence.timed), 'file')} with {runtime.timer[0]}. --no-timing skips that.")
        time_file = pkgutil.resolve_name(runtime.timer[1])
        threads = min(evidence.timed[0]["threads"] or 1, int(local_node().cpus))
        try:
            for row in evidence.timed:
                with tempfile.TemporaryDirectory(dir=staging) as other:
                    if not (path := written.get(row["trial_id"])):
                        trust, path = self.trust_remote_code, Path(other)
                        export_row(self.results, row, path, container.name, self.device, trust, False)
                        path = container.load().weight_files(path)[0] if container.single_file else path
                    with undisturbed():
                        speed = time_file(program, path, threads, kv_cache_of(row))
                    evidence.speeds[row["trial_id"]] = speed
        except QuantsweepError as cause:
            say(f"warning: not every file was timed: {cause}")


def _paths(folder: Path, receipt: Receipt) -> dict[str, Path]:
    """What a runtime is given, by the id of each trial in the folder."""
    return {str(each.trial_id): export_path(place, each) for place, each in exports_in(folder, receipt)}


def _name_files(evidence: Evidence | Family, receipt: Receipt) -> None:
    if isinstance(evidence, Family):
        evidence.names = {trial_id: path.name for trial_id, path in _paths(Path(), receipt).items()}


def _add_evidence(evidence: Evidence | Family, folder: Path, receipt: Receipt) -> list[str]:
    """Completes the card, and returns the names of the files that this wrote."""
    _name_files(evidence, receipt)
    sentences = [*evidence.sentences(), f"The search's spec has the hash {evidence.proposal.digest}."]
    if not isinstance(evidence, Family):
        append_section(folder, "Why this file", evidence.tables(), sentences)
        return [CARD]
    append_section(folder, "Which file to take", evidence.tables(), sentences)
    (folder / _CHART).write_text(evidence.chart(), encoding="utf-8")
    with (folder / CARD).open("a", encoding="utf-8") as card:
        card.write(f"\n![KL against the size of the file]({_CHART})\n")
    return [CARD, _CHART]


def _receipt(folder: Path) -> Receipt | None:
    """A damaged one counts as none."""
    try:
        return read_receipt(folder)
    except FaultyExportError:
        return None


def _least_bytes(proposal: Proposal) -> float:
    candidates, weights = proposal.candidates, proposal.model.parameters or 0
    goal = candidates.goal
    fills = goal.max_kl is None and not goal.fastest
    each = _FILLED_BYTES_PER_WEIGHT if fills else _LEAST_BYTES_PER_WEIGHT
    limits = [entry["target_mb"] for entry in candidates.entries if "kv_cache" in entry and fills]
    sizes = candidates.sizes_mb or [min([*limits, goal.max_size_mb or math.inf])]
    return sum(min(weights * each, size * 1e6) for size in sizes)


def print_evidence(evidence: Evidence | Family) -> None:
    for headings, cells in evidence.tables():
        print()
        print_table(headings, cells, right=headings[LEFT_COLUMNS:])
    print("", *map(printable, evidence.sentences()), "", sep="\n")


def _print_file(evidence: Evidence | Family, folder: Path, receipt: Receipt) -> None:
    """Of several sizes, the middle one is the example."""
    pick, candidates = evidence.members[len(evidence.members) // 2].finalists[0], evidence.proposal.candidates
    runtime, path = candidates.goal.runtime, _paths(folder, receipt)[pick["trial_id"]]
    conditions = read_runs_on(pick["runs_on"])[runtime]
    options = dict.fromkeys([*conditions.options, *(candidates.memory.options if candidates.memory else ())])
    # A bare name could be taken for a Hub id, and one that starts with a dash for an option.
    name = str(path) if path.is_absolute() or path.parts[:1] == ("..",) else f"./{path}"
    command = RUNTIMES[runtime].serve(name, conditions._replace(options=tuple(options)))
    needs = f" It needs {conditions}." if any(conditions) else ""
    figures = f"{size_text(pick['file_size_mb'])} MB, at a KL of {pick['kl_divergence']:.4g}"
    if isinstance(evidence, Family):
        print(printable(f"{folder} holds {count(len(evidence.members), 'size')}."), end=" For example, ")
    print(printable(f"{path} takes {figures}.{needs} Serve it with:"))
    print(printable(f"  {shlex.join(command)}"))
