"""The sentences that the markdown report, the page and `quantsweep best` share. All are plain text."""

import math
import shlex
from collections.abc import Iterable

from orchestrator.query.answers import answer_warnings
from orchestrator.query.best import TIE, Answer, logits_warning
from orchestrator.query.goals import SearchPick
from orchestrator.query.labels import bits_text, number, protocol_words, size_text, trial_name
from orchestrator.query.rankings import ACCURACY, KL, Ranking
from orchestrator.query.reliability import below_noise, fell_back_to_eager, never_fit, simulated, timed_alike
from orchestrator.query.runtimes import results_option
from orchestrator.query.sizes import has_file_size, share_of_original
from orchestrator.query.tables import Table
from orchestrator.store.location import Location
from orchestrator.store.order import turn_of
from orchestrator.store.reader import Row
from orchestrator.text import count, printable, shorten
from quant.config import functions as pool

SIMULATED_NOTE = "Its arithmetic is simulated here, so it has no time and no peak memory."


def figures(ranking: Ranking, row: Row) -> list[tuple[str, str, str]]:
    """Returns the name and value of each main figure of a trial, and how it compares with the unquantized model's."""
    base = ranking.base or {}

    def against(column: str) -> str:
        return f"{row[column] / base[column] - 1:+z.1%} on base" if base.get(column) else ""

    def share(column: str) -> str:
        return f"{row[column] / base[column]:.0%} of base" if base.get(column) else ""

    found = []
    if has_file_size(row):
        part = share_of_original(row)
        note = f"{part:.0%} of the original's {size_text(row['original_size_mb'])} MB" if part else ""
        found.append(("file size", f"{size_text(ranking.size(row))} MB", note))
    elif math.isfinite(ranking.size(row)):
        what, column = (
            ("peak memory", "peak_mem_alloc_mb") if ranking.imported else ("model size", "model_size_mb")
        )
        found.append((what, f"{size_text(row[column])} MB", share(column)))
    if row["bits_per_weight"]:
        found.append(("stored bits", bits_text(row), "per weight"))
    score = number(row[ranking.metric.column], 3 if ranking.metric is KL else 4)
    if ranking.metric is KL:
        agreement = row["top1_agreement"]
        found.append(("KL", score, "" if agreement is None else f"{agreement:.1%} same top token"))
    else:
        found.append(
            (ranking.metric.label, score, f"base {number(base[ranking.metric.column])}" if base else "")
        )
    if row["perplexity"] and ranking.metric in (KL, ACCURACY):
        found.append(("perplexity", number(row["perplexity"]), against("perplexity")))
    if row["time_ms"]:
        note = share("time_ms") if base and timed_alike(row, base) else ""
        if fell_back_to_eager(row):
            note = ", ".join(filter(None, [note, "without CUDA graphs"]))
        found.append(("decoding step", f"{number(row['time_ms'], 3)} ms", note))
    return found


def figures_line(ranking: Ranking, row: Row) -> str:
    return ", ".join(
        f"{what} {value}" + (f" ({note})" if note else "") for what, value, note in figures(ranking, row)
    )


def advice(pick: Answer) -> str:
    """The word before a pick's name. Nothing says to ship a trial that last night flagged."""
    return "Flagged:" if pick.flags else "Ship"


def caveats(pick: Answer, most: int = 4) -> list[str]:
    """Returns sentences that say how sure the pick is."""
    label = pick.ranking.metric.label
    lines = shorten(pick.flags, most, "It has {} more flags.")
    lines += [warning for table in pick.ranking.tables if (warning := logits_warning(table))]
    lines += pick.warnings
    if best := pick.instead_of:
        lines.append(
            f"The lowest KL is {number(best[KL.column], 3)}, of {trial_name(best)} at "
            f"{size_text(pick.ranking.size(best))} MB. The paired test finds them indistinguishable, so the "
            "smaller wins."
        )
    searches = [_searched(pick, search) for search in pick.ranking.searches if search is not pick.search]
    lines += shorten(searches, most, "{} more searches made a pick.")
    lines += [f"This row: {remark}." for remark in pick.ranking.remarks(pick.row)]
    lines += row_notes(pick.row)
    if pick.within_noise:
        floor = max(row["kl_noise"] or 0 for row in (pick.row, *pick.within_noise))
        lines.append(
            f"Its KL differs by less than the noise of 16-bit arithmetic (kl_noise {number(floor, 2)}) from: "
            f"{names(pick.within_noise, most)}. Another device or dtype may order them differently."
        )
    if pick.ranking.imported and pick.row["function"]:
        lines.append(f"{pick.row['method']} is numbered by {pick.row['imported_from']}, not by quantsweep.")
    if pick.tied:
        lines.append(f"Tied with it, within {TIE:.0%} of its {label}: {names(pick.tied, most)}.")
    if pick.undecided:
        lines.append(f"The data cannot tell it from: {names(pick.undecided, most)}. Scoring more would.")
    if not pick.paired and len(pick.ranking.rows) > 1:
        why = (
            "Imported tables hold no scores per window"
            if pick.ranking.imported
            else "One window or clip was scored"
        )
        lines.append(f"{why}, so ties cannot be tested.")
    elif not (pick.tied or pick.undecided or pick.within_noise) and len(pick.ranking.rows) > 1:
        lines.append("No other trial within these limits is tied with it or too close to call.")
    return lines


def _searched(pick: Answer, search: SearchPick) -> str:
    """Says what a search picked, and with which goal."""
    row, name = search.row, "this trial"
    if row is not pick.row:
        figures = (
            f"KL {number(row[KL.column], 3)}, {size_text(pick.ranking.size(row))} MB, id {row['trial_id']}"
        )
        name = f"{trial_name(row)} ({figures})"
    outcome = f"picked {name} as" if search.met else f"missed its goal, and {name} came closest to"
    return printable(f"The search {search.sweep} {outcome} {search.aim}.")


def row_notes(row: Row) -> list[str]:
    """Returns the trial's own notes, and says which of its figures must be read with care."""
    notes = [printable(" ".join(row["notes"].split()))] if row["notes"] else []
    if simulated(row) and "simulated" not in (row["notes"] or ""):
        notes.append(SIMULATED_NOTE)
    if below_noise(row):
        notes.append(
            f"Its KL is below the noise of 16-bit arithmetic (kl_noise {number(row['kl_noise'], 2)})."
        )
    if fell_back_to_eager(row):
        notes.append("Its time does not compare with those taken under CUDA graphs.")
    if never_fit(row) and not row["notes"]:
        notes.append("It does not fit the device, so its time and memory were not measured.")
    return notes + answer_warnings(row)


def names(rows: list[Row], most: int) -> str:
    more = f"; and {len(rows) - most} more" if len(rows) > most else ""
    return "; ".join(map(trial_name, rows[:most])) + more


def best_command(ranking: Ranking, name_dataset: bool, name_setting: bool, results: Location) -> str:
    """The `best` command that chooses from this ranking, without a runtime or a limit."""
    words = ["quantsweep", "best", "--model", ranking.model]
    words += ["--dataset", ranking.dataset] if name_dataset else []
    words += ["--setting", ranking.tables[0].setting] if name_setting else []
    return shlex.join(words + results_option(results))


def provenance(table: Table) -> list[tuple[str, str]]:
    """The protocol, the data and the hardware of a table."""
    if table.imported_from:
        return [
            ("Source", f"imported from {table.imported_from}; not measured here"),
            ("Protocol", "unknown, as is the hardware, so these rows do not compare with measured ones"),
        ]
    newest, rows = table.newest, table.rows
    facts = [("Protocol", ", ".join([*protocol_words(newest["protocol"]), f"dtype {newest['dtype']}"]))]
    scored = {}
    for row in sorted(rows, key=turn_of):
        amount = row["eval_tokens"] or row["eval_samples"]
        if row["status"] == "ok" and amount:
            scored[row["dataset"]] = (
                f"{count(amount, 'token' if row['eval_tokens'] else 'clip')} of {row['dataset']}"
            )
    hardware = f"{newest['device_name']} ({newest['device']})"
    if newest["device"] == "cpu" and (threads := _distinct(row["threads"] for row in rows)):
        hardware += f", threads per trial: {threads}"
    if shared := sum(bool(row["shared_timing"]) for row in rows):
        hardware += f"; {count(shared, 'row')} timed while other workers shared the device"
    libraries = [
        f"{name} {versions}"
        for name in ("torch", "transformers", "torchao")
        if (versions := _distinct(row[f"{name}_version"] for row in rows))
    ]
    other_dtype = [row for row in rows if row["compute_dtype"] not in (None, row["dtype"])]
    floors: dict[str, float] = {}
    for row in (row for row in rows if row["kl_noise"]):
        dtype = row["compute_dtype"] or row["dtype"]
        floors[dtype] = max(floors.get(dtype, 0.0), row["kl_noise"])
    facts += [
        ("Rounded logits", (logits_warning(table) or "").rstrip(".")),
        (
            "KL noise",
            ", ".join(f"up to {number(floor, 2)} in {dtype}" for dtype, floor in sorted(floors.items())),
        ),
        ("Scored", ", ".join(scored.values())),
        ("Calibration", _distinct(row["calibration"] for row in rows)),
        ("Hardware", hardware),
        ("Computed in " + _distinct(row["compute_dtype"] for row in other_dtype), names(other_dtype, 6)),
        ("Libraries", ", ".join(libraries)),
        ("Checkpoint", newest["model_fingerprint"] or ""),
        ("Last measured", f"{newest['created_at']:%Y-%m-%d %H:%M} UTC"),
    ]
    return [(what, text) for what, text in facts if text]


def function_meanings(rows: list[Row]) -> list[tuple[str, str]]:
    """Says which function each method label among the measured rows stands for."""
    meanings = {}
    for row in rows:
        function = row["function"]
        if not function or row["imported_from"]:
            continue
        if known := pool.BY_NAME.get(function):
            meanings[known.id, row["method"]] = f"{known.name}, f(x) = {known.formula}"
        else:
            what = (
                "a function chosen for each layer" if function == pool.AUTO else f"the composition {function}"
            )
            meanings[len(pool.POOL), row["method"]] = what
    return [(method, meaning) for (_, method), meaning in sorted(meanings.items())]


def _distinct(values: Iterable[object]) -> str:
    return " and ".join(sorted({str(value) for value in values if value is not None}))
