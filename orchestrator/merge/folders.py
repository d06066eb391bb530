"""Merges whole folders: the rows first, and then the records that refer to them."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

from orchestrator.merge.outcome import Merged
from orchestrator.merge.rows import merge_rows
from orchestrator.store import StoreError, read_manifests, read_rows
from orchestrator.store.files import list_files, locked, replace_file, safe_name
from orchestrator.store.manifest import Manifest
from orchestrator.store.nightly_state import SweepState, editing, read_state
from orchestrator.store.reader import require_results

_APPENDED = (("logs", ".log"), ("searches", ".jsonl"), ("nightly", ".log"))
_UNREADABLE = "{} is damaged or unreadable, or its counterpart is, so it is left out."


def merge_results(sources: Sequence[Path], results: Path) -> list[Merged]:
    """Adds to `results` what the sources hold and it lacks. The sources are only read."""
    for source in sources:
        if source.resolve() == results.resolve():
            raise StoreError(f"{source} is the folder that is merged into; name another with --results")
        require_results(source)
    for folder in (*sources, results):  # these refuse a later format, before anything is written
        read_rows(folder, ["run_id"])
        read_manifests(folder)
    outcomes = [Merged(str(source)) for source in sources]
    with locked(results / ".import.lock"):
        for source, merged in zip(sources, outcomes, strict=True):
            merge_rows(source, results, merged)
            steps = [("runs", ".json", _manifest), *((*kind, _appended) for kind in _APPENDED)]
            for name, suffix, step in [*steps, ("nightly", ".json", _state)]:
                for path in list_files(source / name, suffix):
                    if path.is_symlink():  # it could copy any file of this user into shared results
                        merged.unreconciled.append(f"{path} is a link, so it is left out.")
                        continue
                    try:
                        step(path, results / name / path.name, merged)
                    except (OSError, ValueError):
                        merged.unreconciled.append(_UNREADABLE.format(path))
    return outcomes


def _manifest(path: Path, target: Path, merged: Merged) -> None:
    """Of two records of one run, the later one is kept."""
    content = path.read_bytes()
    theirs = Manifest.model_validate_json(content)
    if theirs.state == "running":
        merged.notes.append(f"Run {theirs.run_id} had not ended there; if it still runs, merge again later.")
    if target.exists():
        ours = Manifest.model_validate_json(target.read_bytes())
        same_run = (ours.started_at, ours.spec) == (theirs.started_at, theirs.spec)
        if ours == theirs or (same_run and theirs.state == "running"):
            return
        if not (same_run and ours.state == "running"):
            merged.unreconciled.append(
                f"{path} and {target} describe the run differently; the second is kept."
            )
            return
    replace_file(target, content)
    merged.files += 1


def _appended(path: Path, target: Path, merged: Merged) -> None:
    """A file that only grows replaces its own start, and goes beside any other file of its name."""
    content = path.read_bytes()
    for number in count(1):
        place = target if number == 1 else target.with_name(f"{target.stem}.{number}{target.suffix}")
        held = place.read_bytes() if place.exists() else None
        if held is not None and held.startswith(content):
            return
        if held is None or content.startswith(held):
            replace_file(place, content)
            merged.files += 1
            merged.notes += [f"{path} differs from {target}, so it is kept as {place.name}."] * (number > 1)
            return


def _state(path: Path, target: Path, merged: Merged) -> None:
    """Never moves a pinned baseline. Locks and nights under way belong to their own folder."""
    theirs, results = SweepState.model_validate_json(path.read_bytes()), target.parent.parent
    try:
        ours = read_state(results, theirs.sweep)
    except StoreError as error:
        merged.unreconciled.append(f"{error}.")
        return
    if ours.baseline and theirs.baseline and ours.baseline != theirs.baseline:
        merged.unreconciled.append(
            f"The baseline of {theirs.sweep} is {ours.baseline} here and {theirs.baseline} in {merged.source}. "
            f"The first stays, with its verdict; `quantsweep accept {theirs.baseline}` pins the other."
        )
    elif theirs.baseline and not (results / "runs" / f"{safe_name(theirs.baseline)}.json").exists():
        merged.unreconciled.append(
            f"{path} pins run {theirs.baseline}, which has no record, so it is left out."
        )
    elif _take(ours, theirs):
        with editing(results, theirs.sweep) as state:
            merged.files += _take(state, theirs)


def _take(ours: SweepState, theirs: SweepState) -> bool:
    """Takes a missing baseline, and a later verdict against the same one. It returns whether anything changed."""
    before = ours.baseline, ours.verdict
    ours.baseline = ours.baseline or theirs.baseline
    if ours.baseline == theirs.baseline:
        ours.verdict = max(
            filter(None, (ours.verdict, theirs.verdict)), key=lambda v: v.started_at, default=None
        )
    return before != (ours.baseline, ours.verdict)
