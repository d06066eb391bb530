"""The folder that `auto` fills: claiming it before the search, and writing, checking and announcing the pick."""

import math
import pkgutil
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from orchestrator.auto.evidence import LEFT_COLUMNS, Evidence
from orchestrator.auto.proposal import Proposal
from orchestrator.choice.goal import Goal
from orchestrator.cli.common import print_table, say
from orchestrator.cli.export import export_row
from orchestrator.cli.verify import Findings, examine
from orchestrator.planning.plan import make_plan
from orchestrator.query.runtimes import export_command
from orchestrator.text import count, printable
from quant.config.trial import digest
from quant.errors import FaultyExportError, InputError, QuantsweepError
from quant.export.card import append_section, read_card
from quant.export.folder import check_empty, check_writable, staged
from quant.export.receipt import (
    CARD,
    Checksum,
    Receipt,
    export_path,
    layers_digest,
    read_receipt,
    write_receipt,
)
from quant.export.replacing import make_way
from quant.export.source import source_digest
from quant.targets.base import read_runs_on
from quant.targets.registry import CONTAINERS, RUNTIMES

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

    @classmethod
    def claim(
        cls, folder: Path, proposal: Proposal, goal: Goal, results: str, device: str | None, trust: bool
    ) -> Self:
        """Refuses a folder that could not take the pick, whichever that will be. It writes nothing."""
        check_writable(folder)
        if Path(results).resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{folder} would hold the results too; give --out or --results another folder")
        plan = make_plan(proposal.spec)
        data = [
            (c.scored.fingerprint, c.calibration and c.calibration.fingerprint) for c in plan.corpora.values()
        ]
        bits = [] if goal.max_bits is None else [goal.max_bits]
        search = {
            "model": proposal.model.fingerprint,
            "data": digest(data),
            "goal": digest([goal.runtime, goal.max_size_mb, goal.max_kl, proposal.effort_name, *bits]),
        }
        if (receipt := _receipt(folder)) and receipt.search:
            if changed := [text for key, text in _OTHER.items() if receipt.search.get(key) != search[key]]:
                raise InputError(
                    f"{folder} holds an export {changed[0]}; give --out another folder, or remove it"
                )
        elif not (
            (card := read_card(folder))
            and card.search == proposal.digest
            and any(t.trial_id == card.trial_id for device in ("cpu", "cuda") for t in plan.trials(device))
        ):
            check_empty(folder)
            check_writable(folder, _least_bytes(proposal))
        return cls(folder, search, results, device, trust)

    def deliver(self, evidence: Evidence) -> None:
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
            receipt, findings = self._write(evidence, receipt)
        elif receipt.warning:
            say(f"warning: {receipt.warning}")
        print_evidence(evidence)
        print(*map(printable, findings.checked), "", sep="\n")
        _print_file(evidence, self.folder, receipt)

    def _outdated(self, receipt: Receipt, evidence: Evidence) -> str | None:
        pick = evidence.finalists[0]
        if receipt.source != source_digest(evidence.proposal.model):
            return "The model's chat template, or another file beside its weights, has changed."
        if receipt.trial_id != pick["trial_id"] or receipt.layers != layers_digest(pick):
            return "It holds another pick than today's."
        if (
            self.distinct_name
            and CONTAINERS[receipt.format].single_file
            and [Path(name).stem for name in receipt.weights] != [receipt.name]
        ):
            return "Its file has another name."
        return None

    def _write(self, evidence: Evidence, old: Receipt | None) -> tuple[Receipt, Findings]:
        """The folder's old files stay until the new ones have passed."""
        goal, pick = evidence.proposal.candidates.goal, evidence.finalists[0]
        format, ours = RUNTIMES[goal.runtime].container, bool(old or read_card(self.folder))
        with staged(self.folder, replacing=ours) as staging:
            export_row(
                self.results,
                pick,
                staging,
                format,
                self.device,
                self.trust_remote_code,
                True,
                self.distinct_name,
            )
            receipt = read_receipt(staging)
            assert receipt
            limit = goal.max_size_mb and round(goal.max_size_mb * 1e6)
            receipt = receipt.model_copy(update={"search": self.search, "limit_bytes": limit})
            say("Checking what was written.")
            findings = examine(staging, receipt, self.trust_remote_code)
            if findings.faults:
                raise FaultyExportError(
                    f"the pick's export failed its check, and was discarded. {' '.join(findings.faults)} "
                    f"To look at it: {export_command(pick, goal.runtime, self.results)}"
                )
            self._time(evidence, staging)
            sentences = [*evidence.sentences(), f"The search's spec has the hash {evidence.proposal.digest}."]
            append_section(staging, "Why this file", evidence.tables(), sentences)
            receipt = receipt.model_copy(
                update={"files": receipt.files | {CARD: Checksum.of(staging / CARD)}}
            )
            write_receipt(staging, receipt)
            if ours and (kept := make_way(self.folder, old, receipt)):
                say(f"The files that may have been edited are now in {kept}.")
        return receipt, findings

    def _time(self, evidence: Evidence, staging: Path) -> None:
        """Times the finalists and the usual choice, if the runtime's program for that is there."""
        runtime = RUNTIMES[evidence.proposal.candidates.goal.runtime]
        container = CONTAINERS[runtime.container]
        if not runtime.timer or not (program := container.find_program(runtime.timer[0])):
            return
        say(f"Timing {count(len(evidence.timed), 'file')} with {runtime.timer[0]}.")
        time_file = pkgutil.resolve_name(runtime.timer[1])
        try:
            for row in evidence.timed:
                with tempfile.TemporaryDirectory(dir=staging) as other:
                    where = staging if row is evidence.finalists[0] else Path(other)
                    if where != staging:
                        trust = self.trust_remote_code
                        export_row(self.results, row, where, container.name, self.device, trust, False)
                    path = container.load().weight_files(where)[0] if container.single_file else where
                    evidence.speeds[row["trial_id"]] = time_file(program, path)
        except QuantsweepError as cause:
            say(f"warning: not every file was timed: {cause}")


def _receipt(folder: Path) -> Receipt | None:
    """A damaged one counts as none."""
    try:
        return read_receipt(folder)
    except FaultyExportError:
        return None


def _least_bytes(proposal: Proposal) -> float:
    goal, weights = proposal.candidates.goal, proposal.model.parameters or 0
    each = _FILLED_BYTES_PER_WEIGHT if goal.max_kl is None else _LEAST_BYTES_PER_WEIGHT
    return min(weights * each, (goal.max_size_mb or math.inf) * 1e6)


def print_evidence(evidence: Evidence) -> None:
    for headings, cells in evidence.tables():
        print()
        print_table(headings, cells, right=headings[LEFT_COLUMNS:])
    print("", *map(printable, evidence.sentences()), "", sep="\n")


def _print_file(evidence: Evidence, folder: Path, receipt: Receipt) -> None:
    pick, runtime = evidence.finalists[0], evidence.proposal.candidates.goal.runtime
    conditions, path = read_runs_on(pick["runs_on"])[runtime], export_path(folder, receipt)
    # A bare name could be taken for a Hub id, and one that starts with a dash for an option.
    name = str(path) if path.is_absolute() or path.parts[:1] == ("..",) else f"./{path}"
    command = RUNTIMES[runtime].serve(name, conditions)
    needs = f" It needs {conditions}." if any(conditions) else ""
    figures = f"{pick['file_size_mb']:,.1f} MB, at a KL of {pick['kl_divergence']:.4g}"
    print(printable(f"{path} takes {figures}.{needs} Serve it with:"))
    print(printable(f"  {shlex.join(command)}"))
