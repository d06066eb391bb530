"""The twelve-column table as TSV and as markdown."""

import csv
import io
import re

from tabulate import tabulate

from orchestrator.store.reader import Row
from orchestrator.store.schema import COST_COLUMNS, TABLE_COLUMNS

_LABELS = ("dataset", "method", "model", "params")
# An underscore inside a word is plain text in markdown, and most labels have one.
_MARKUP = re.compile(r"[\\|`*<>\[\]&~$]|(?<![^\W_])_|_(?![^\W_])")
_INVISIBLE = re.compile(r"[\x00-\x1f\x7f\x85\u2028\u2029]")


def escape(text: object) -> str:
    """Escapes a user's text so that markdown shows it unchanged and on one line."""
    return _INVISIBLE.sub(lambda found: f"&#{ord(found[0])};", _MARKUP.sub(r"\\\g<0>", str(text)))


def to_tsv(rows: list[Row]) -> str:
    """Writes the table alone, at full precision."""
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    writer.writerow(TABLE_COLUMNS)
    for row in rows:
        writer.writerow(
            _inert(row[name] or "") if name in _LABELS else _figure(row, name) for name in TABLE_COLUMNS
        )
    return text.getvalue()


def to_markdown(rows: list[Row]) -> str:
    """Writes the table with a leading index column and six significant digits."""
    cells = [
        [
            index,
            *(
                escape(row[name] or "") if name in _LABELS else _short(_figure(row, name))
                for name in TABLE_COLUMNS
            ),
        ]
        for index, row in enumerate(rows)
    ]
    alignment = ["right", *("left" if name in _LABELS else "right" for name in TABLE_COLUMNS)]
    return tabulate(
        cells, ["", *TABLE_COLUMNS], "pipe", disable_numparse=True, colalign=alignment if rows else None
    )


def _figure(row: Row, name: str) -> float | None:
    """A metric that does not apply is 0. A cost that was not measured stays empty, or it would look best."""
    if row[name] is not None or name in COST_COLUMNS:
        return row[name]
    return 0 if name == "bits" else 0.0


def _short(figure: float | None) -> str:
    return "" if figure is None else f"{figure:g}"


def _inert(label: str) -> str:
    """Puts a quote before a label that starts like a formula, which a spreadsheet would otherwise run."""
    return f"'{label}" if re.match(r"[\s']*[=+@-]", label) and label.strip("-") else label
