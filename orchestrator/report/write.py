"""Decides which files make up a results folder's reports, and writes them."""

import json
import posixpath
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa

from orchestrator.methods import BASE, UNIFORM
from orchestrator.query.best import logits_warning, recommend
from orchestrator.query.labels import trial_name
from orchestrator.query.rankings import rankings_of
from orchestrator.query.tables import Table, load_tables, read_index
from orchestrator.report import captions, markdown
from orchestrator.report.cells import to_tsv
from orchestrator.report.charts import size_chart
from orchestrator.report.history import HISTORY_COLUMNS, measurements_of
from orchestrator.report.nights import table_notices
from orchestrator.report.page import PageContext, asset, index_page, model_page, status_counts
from orchestrator.store.files import safe_name
from orchestrator.store.location import Location, locate
from orchestrator.store.nightly_state import SweepState, read_states
from orchestrator.store.place import Place

_INDEX = "index.html"
# For each table: the files that were written, so that only ours are ever removed, and its line in the index.
_WRITTEN = ".written.json"
_BESIDE_A_RECIPE = (BASE, UNIFORM, "ao_woq")


def write_reports(results: Location, models: Collection[str] | None = None) -> list[Path | str]:
    """Writes the reports of these models, or of all, and the index. It returns paths or URLs, the index last."""
    results = locate(results)
    folder = results / "reports"
    # Reading under the lock too means that whoever writes last has seen every row.
    with (folder / ".lock").locked():
        index = read_index(results, HISTORY_COLUMNS)
        present = index.group_by(["model", "imported_from"]).aggregate([])
        pairs = [
            (row["model"], row["imported_from"]) for row in present.to_pylist() if row["model"] is not None
        ]
        stems = _stems(pairs)
        before = _read_written(folder)
        asked = {
            stems[pair] for pair in pairs if models is None or pair[0] in models or stems[pair] not in before
        }
        wanted = {pair[0] for pair in pairs if stems[pair] in asked}

        by_stem: dict[str, list[Table]] = defaultdict(list)
        for table in load_tables(results, wanted, index):
            if (stem := stems.get((table.model, table.imported_from))) in asked:
                by_stem[stem].append(table)
        past, states = measurements_of(index, wanted), read_states(results)

        files: dict[str, str] = {}
        written = {stem: entry for stem, entry in before.items() if stem in stems.values()}
        for stem, tables in by_stem.items():
            made, summary = _files_of(stem, tables, past, states, str(results))
            files |= made
            written[stem] = {"files": list(made), **summary}
        files[_INDEX] = index_page([entry for _, entry in sorted(written.items())], states, results)
        folder.map(lambda name: (folder / name).write(files[name].encode(), durable=False), files)
        _remove_stale(folder, before, written)
        (folder / _WRITTEN).write(json.dumps(written, sort_keys=True).encode(), durable=False)
    return [(folder / name).location for name in files]


def _stems(pairs: list[tuple[str, str | None]]) -> dict[tuple[str, str | None], str]:
    """Returns the path under reports/ of each model and each imported file, without a suffix."""
    models = _file_names({model: model for model, source in pairs if not source}, {"index", "imported"})
    sources = {source: PurePosixPath(source).stem for _, source in pairs if source}
    clashing = [stem.casefold() for stem in sources.values()]
    imported = _file_names(
        {
            name: stem if clashing.count(stem.casefold()) == 1 else name.replace(".", "_")
            for name, stem in sources.items()
        }
    )
    return {
        (model, source): f"imported/{imported[source]}" if source else models[model]
        for model, source in pairs
    }


def _file_names(labels: dict[Any, str], reserved: Collection[str] = ()) -> dict[Any, str]:
    """Returns names that differ even where case is ignored, and that cannot clash with another report's file."""
    names, taken = {}, set(reserved)
    for key, label in sorted(labels.items(), key=lambda item: (item[1], str(item[0]))):
        name = safe_name(label, reserved=label.lower().endswith((".md", ".tsv", ".html", ".svg")))
        while name.casefold() in taken:
            name = safe_name(label := f"{label} ")
        taken.add(name.casefold())
        names[key] = name
    return names


def _files_of(
    stem: str, tables: list[Table], past: pa.Table, states: list[SweepState], results: str
) -> tuple[dict[str, str], dict[str, Any]]:
    """Makes all the files of one model or imported file. The first table gets the names without a setting."""
    settings = _file_names({index: table.setting for index, table in enumerate(tables) if index})
    stems = [stem, *(f"{stem}/{settings[index]}" for index in range(1, len(tables)))]
    files: dict[str, str] = {}
    summaries = []
    flagged: dict[str, str] = {}
    for table, own in zip(tables, stems, strict=True):
        here, name = posixpath.split(own)
        title = table.imported_from or table.model
        nights = table_notices(table, states, past)
        recipes = (
            {} if table.imported_from else _recipes(table, {other.casefold() for other in settings.values()})
        )
        for recipe, (file, part) in recipes.items():
            files[f"{own}/{file}.md"] = markdown.report(
                f"{title}: {recipe}", part, [], [("All trials", f"../{name}.md")], nights, results
            )
            files[f"{own}/{file}.tsv"] = to_tsv(part.rows)
        others = [
            (t.setting, posixpath.relpath(f"/{s}", f"/{here}"))
            for t, s in zip(tables, stems, strict=True)
            if s != own
        ]

        picks = [(ranking, recommend(ranking)) for ranking in rankings_of(table)]
        recommendations = []
        for index, pick in enumerate(pick for _, pick in picks if pick):
            plot = f"{name}/plot-{index + 1}.svg" if index else f"{name}.svg"
            files[posixpath.join(here, plot)] = size_chart(pick.ranking, pick.row, str(asset("chart.css")))
            recommendations.append(markdown.recommendation(pick, plot, results))
        links = [("The interactive report", f"{name}.html")]
        links += [(f"Recipe {recipe}", f"{name}/{file}.md") for recipe, (file, _) in recipes.items()]
        links += [(f"Setting {setting}", f"{path}.md") for setting, path in others]
        files[f"{own}.md"] = markdown.report(title, table, recommendations, links, nights, results)
        files[f"{own}.tsv"] = to_tsv(table.rows)

        context = PageContext(
            title=title,
            index=posixpath.relpath(f"/{_INDEX}", f"/{here}"),
            links=[("Markdown", f"{name}.md"), ("TSV", f"{name}.tsv")],
            other_settings=[(setting, f"{path}.html") for setting, path in others],
            is_default=own == stem and not table.imported_from,
            states=states,
            nights=nights,
            past=past,
            results=results,
        )
        files[f"{own}.html"] = model_page(table, picks, context)
        flagged |= dict.fromkeys(table.flags, f"{own}.html")
        summaries.append(
            {
                "title": title,
                "page": f"{own}.html",
                "imported": bool(table.imported_from),
                "hardware": table.newest["device_name"],
                "date": f"{table.newest['created_at']:%Y-%m-%d}",
                "warning": logits_warning(table),
                "statuses": status_counts(table),
                "flags": {p.ranking.dataset: p.flags[0] for _, p in picks if p and p.flags},
                "picks": [
                    [p.ranking.dataset, trial_name(p.row), p.reason, captions.figures(p.ranking, p.row)]
                    for _, p in picks
                    if p
                ],
            }
        )
    return files, summaries[0] | {"flagged": flagged}


def _recipes(table: Table, reserved: set[str]) -> dict[str, tuple[str, Table]]:
    """Returns each recipe's file name, and a table of its rows beside those of the methods in `_BESIDE_A_RECIPE`."""
    recipes = {}
    for recipe, file in _file_names(
        {r["params"]: r["params"] for r in table.rows if r["function"]}, reserved
    ).items():
        rows, unmeasured = (
            [r for r in part if r["method"] in _BESIDE_A_RECIPE or (r["function"] and r["params"] == recipe)]
            for part in (table.rows, table.unmeasured)
        )
        recipes[recipe] = (file, replace(table, rows=rows, unmeasured=unmeasured))
    return recipes


def _read_written(folder: Place) -> dict[str, Any]:
    try:
        written = json.loads((folder / _WRITTEN).read())
        return {
            stem: entry
            for stem, entry in written.items()
            if all((folder / f).exists() for f in entry["files"][-1:])
        }
    except (OSError, ValueError, AttributeError, KeyError, TypeError):
        return {}  # everything is written again


def _remove_stale(folder: Place, before: dict[str, Any], after: dict[str, Any]) -> None:
    """Removes the files of tables that have moved, such as an older setting's recipes."""
    kept = {name.casefold() for entry in after.values() for name in entry["files"]}
    for name in (name for entry in before.values() for name in entry["files"] if name.casefold() not in kept):
        folder.discard(name)
