"""Merges whole folders or buckets: the rows first, and then the records that refer to them."""

from collections.abc import Sequence
from functools import partial
from itertools import count

from orchestrator.merge.outcome import Merged
from orchestrator.merge.rows import merge_rows
from orchestrator.store import StoreError, read_manifests, read_rows
from orchestrator.store.files import safe_name
from orchestrator.store.location import Location, locate
from orchestrator.store.manifest import Manifest
from orchestrator.store.nightly_state import SweepState, editing, read_state
from orchestrator.store.place import Place
from orchestrator.store.reader import require_results
from orchestrator.store.texts import TEXTS

_APPENDED = (("logs", ".log"), ("searches", ".jsonl"), ("nightly", ".log"))
_UNREADABLE = "{} is damaged or unreadable, or its counterpart is, so it is left out."


def merge_results(others: Sequence[Location], destination: Location) -> list[Merged]:
    """Adds to the destination what the others hold and it lacks. The others are only read."""
    sources, results = list(map(locate, others)), locate(destination)
    for source in sources:
        if source.resolved() == results.resolved():
            raise StoreError(f"{source} is the folder that is merged into; name another with --results")
        require_results(source)
    for folder in (*sources, results):  # these refuse a later format, before anything is written
        read_rows(folder, ["run_id"])
        read_manifests(folder)
    outcomes = [Merged(str(source)) for source in sources]
    with (results / ".import.lock").locked() as lock:
        for source, merged in zip(sources, outcomes, strict=True):
            merge_rows(source, results, merged, lock)
            steps = [
                ("runs", ".json", partial(_manifest, results / "runs")),
                *((name, suffix, partial(_appended, results / name)) for name, suffix in _APPENDED),
                (TEXTS, ".json", partial(_text, results / TEXTS)),
                ("nightly", ".json", partial(_state, results)),
            ]
            for name, suffix, step in steps:
                for path in (source / name).files(suffix):
                    if path.is_link():  # it could copy any file of this user into shared results
                        merged.unreconciled.append(f"{path} is a link, so it is left out.")
                        continue
                    try:
                        step(path, merged)
                    except (OSError, ValueError):
                        merged.unreconciled.append(_UNREADABLE.format(path))
    return outcomes


def _manifest(folder: Place, path: Place, merged: Merged) -> None:
    """Of two records of one run, the later one is kept."""
    content, target = path.read(), folder / path.name
    theirs = Manifest.model_validate_json(content)
    if theirs.state == "running":
        merged.notes.append(f"Run {theirs.run_id} had not ended there; if it still runs, merge again later.")
    if target.exists():
        ours = Manifest.model_validate_json(target.read())
        same_run = (ours.started_at, ours.spec) == (theirs.started_at, theirs.spec)
        if ours == theirs or (same_run and theirs.state == "running"):
            return
        if not (same_run and ours.state == "running"):
            merged.unreconciled.append(
                f"{path} and {target} describe the run differently; the second is kept."
            )
            return
    target.write(content)
    merged.files += 1


def _text(folder: Place, path: Place, merged: Merged) -> None:
    """Other hardware may have written another `mixed` text under the same name."""
    content, target = path.read(), folder / path.name
    if not target.exists():
        target.write(content)
        merged.files += 1
    elif target.read() != content:
        merged.unreconciled.append(
            f"{path} and {target} hold different tokens, so rows from the two were not measured on the same text. "
            "The second is kept."
        )


def _appended(folder: Place, path: Place, merged: Merged) -> None:
    """A file that only grows replaces its own start, and goes beside any other file of its name."""
    content, target = path.read(), folder / path.name
    for number in count(1):
        place = target if number == 1 else folder / f"{target.stem}.{number}{target.suffix}"
        held = place.read() if place.exists() else None
        if held is not None and held.startswith(content):
            return
        if held is None or content.startswith(held):
            place.write(content)
            merged.files += 1
            merged.notes += [f"{path} differs from {target}, so it is kept as {place.name}."] * (number > 1)
            return


def _state(results: Place, path: Place, merged: Merged) -> None:
    """Never moves a pinned baseline. Locks and nights under way belong to their own folder."""
    theirs = SweepState.model_validate_json(path.read())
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
        ours.verdict = max(filter(None, (ours.verdict, theirs.verdict)), key=lambda v: v.turn, default=None)
    return before != (ours.baseline, ours.verdict)
