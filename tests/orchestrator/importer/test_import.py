import json
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from orchestrator.choice.goal import Goal
from orchestrator.importer import import_tables, layout
from orchestrator.query.best import find_rankings, pick
from orchestrator.report import write_reports
from orchestrator.store import load_results, read_rows
from orchestrator.store.schema import TABLE_COLUMNS
from quant.errors import InputError
from tests.orchestrator.command import quantsweep
from tests.orchestrator.rows import comb, row, store_run

VALUES = [
    [0.375, 4, 0.0, "wikitext", "woq", "modèle", "fixed", 4394.5, 4695.25, 6.5, 51.5, 0.0],
    [0.0015, 4, 0.0, "wikitext", "comb_3", "modèle", "nlr", 4394.0, 4697.5, 1.125, 71.75, 0.0],
    [0.38, 32, 0.0, "wikitext", "base", "modèle", "----", 11335.5, 11370.75, 5.9, 20.0, 0.0],
]
LINES = [list(TABLE_COLUMNS), *([str(value) for value in line] for line in VALUES)]
TSV = "".join("\t".join(line) + "\n" for line in LINES)
BARS = ["| " + " | ".join(line) + " |" for line in [LINES[0], ["---:"] * 12, *LINES[1:]]]
FORMS = {
    "tsv": TSV,
    "csv": TSV.replace("\t", ","),
    "spaces after commas": TSV.replace("\t", ", "),
    "byte-order mark and Windows line ends": "\ufeff" + TSV.replace("\n", "\r\n"),
    "old Mac line ends": TSV.replace("\n", "\r"),
    "semicolons and decimal commas": "sep=;\n" + TSV.replace("\t", ";").replace(".", ","),
    "thousands": TSV.replace("11335.5", "11,335.5"),
    "thousands and decimal commas": TSV.replace(".", ",").replace("11335", "11.335").replace("4695", "4 695"),
    "in a code fence": f"```tsv\n{TSV}```\n",
    "labels in another case": TSV.replace("wikitext\tcomb_3", "WikiText\tCOMB_3"),
    "all quoted": "".join(",".join(f'"{cell}"' for cell in line) + "\n" for line in LINES),
    "title and empty rows": 'Results, "final\n\n' + TSV.replace("\n", "\n" + "\t" * 11 + "\n\n"),
    "header as typed": TSV.replace("peak_mem_alloc_mb", " Peak Mem Alloc MB ").replace("wer", "WER"),
    "other order and an index": "".join(
        f"{i}\t" + "\t".join(line[::-1]) + "\n" for i, line in enumerate(LINES)
    ),
    "header repeated": TSV.replace("0.38\t", TSV.splitlines()[0] + "\n0.38\t"),
    "markdown": "# Title\n\n" + "\n".join(BARS) + "\n\nMeasured in May.\n",
    "markdown on one line": " ".join(BARS),
    "spaces in one cell": "".join(f"| {' '.join(line)} | |\n" for line in LINES),
    "aligned text": "".join(" ".join(f"{cell:>20}" for cell in line) + "\n" for line in LINES),
}


def save(folder, text, name="table.tsv"):
    folder.mkdir(exist_ok=True)
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows(tmp_path, form):
    import_tables([save(tmp_path, FORMS[form])], tmp_path)
    stored = read_rows(tmp_path).to_pylist()
    assert [[r[name] for name in TABLE_COLUMNS] for r in stored] == VALUES
    assert [r["status"] for r in stored] == ["ok", "collapsed", "ok"]
    assert {r["imported_from"] for r in stored} == {"table.tsv"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TSV.replace("71.75", "fast"), r", line 3: time_ms is 'fast'"),
        (TSV.replace("\t71.75", ""), ", line 3: found 11 cells"),
        (TSV.replace("71.75", "71\t75"), ", line 3: found 13 cells"),
        (TSV.replace("0.375", ""), ", line 2: accuracy is empty"),
        (TSV.replace("71.75", "71,75"), ", line 3: time_ms is '71,75'"),
        (TSV.replace("woq", "woq\0"), ", line 2: method .* holds a control character"),
        (TSV.replace("0.375", "37.5"), ", line 2: accuracy is 37.5, but must be from 0 to 1"),
        (TSV.replace("\t32\t", "\t3.5\t"), ", line 4: bits is 3.5"),
        (TSV.replace("\twer", "\twr"), ", line 1: the header lacks wer"),
        (TSV.replace("\twer", "\twer\twer"), ", line 1: the header names wer twice"),
        (TSV.replace("\tnlr", '\t"nlr'), ", line 3: found 7 cells"),
        ("\n".join(BARS).replace("| 71.75 ", ""), ", line 4: found 11 cells"),
        (" ".join(BARS).replace("71.75", "x"), ", line 1, row 2: time_ms"),
        (TSV.encode("cp1252"), ", line 2: not UTF-8"),
        (TSV.splitlines()[0], " has a header on line 1 but no rows"),
        ("", " has no header line"),
    ],
)
def test_a_bad_line_is_refused_by_file_and_line_and_nothing_is_imported(tmp_path, text, message):
    with pytest.raises(InputError, match=f"bad.tsv{message}"):
        import_tables([save(tmp_path, TSV), save(tmp_path, text, "bad.tsv")], tmp_path / "results")
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_BYTES", "is larger than"), ("MAX_ROWS", "more than 2 rows")]
)
def test_limits(tmp_path, monkeypatch, limit, message):
    monkeypatch.setattr(layout, limit, 2)
    with pytest.raises(InputError, match=message):
        import_tables([save(tmp_path, TSV)], tmp_path)


def test_importing_again_adds_nothing_whatever_the_name_the_format_or_the_timing(tmp_path):
    files = [save(tmp_path, TSV), save(tmp_path, FORMS["markdown"], "copy.md")]
    with ThreadPoolExecutor(3) as pool:
        outcomes = list(pool.map(lambda _: import_tables(files, tmp_path), range(3)))
    assert sum(outcome.added for attempt in outcomes for outcome in attempt) == 1
    assert read_rows(tmp_path).num_rows == 3


def test_files_share_neither_functions_nor_reports_nor_a_ranking_with_each_other_or_with_us(tmp_path):
    store_run(tmp_path, [comb("sqrt", model="modèle", dataset="wikitext")])
    other = TSV.replace("0.0015", "0.39").replace("5.9", "7.7")
    import_tables([save(tmp_path / "a", TSV), save(tmp_path / "b", other)], tmp_path)
    functions = load_results(tmp_path, method="comb_3")["function"]
    assert sorted(functions) == ["sqrt", "table-2.tsv:comb_3", "table.tsv:comb_3"]
    assert {"table.tsv", "table-2.tsv", "modèle.tsv", "nlr.tsv"} == {
        p.name for p in write_reports(tmp_path) if p.suffix == ".tsv"
    }
    assert [ranking.imported for ranking in find_rankings(tmp_path, None, None, None)] == [False]
    rankings = find_rankings(tmp_path, None, None, "imported")
    assert sorted(pick(ranking, Goal()).row["method"] for ranking in rankings) == ["comb_3", "woq"]


@pytest.mark.parametrize("suffix", [".tsv", ".md"])
def test_our_own_reports_come_back_with_their_labels_and_collapses(tmp_path, suffix):
    labels = ["=1+1", "a|b\tc", "../<b>*x*_", "'=q", 'say "hi"\\', "007", "&amp;"]
    rows = [row(method, dataset=label) for label in labels for method in ("base", "woq")]
    rows.append(row(bits=2, dataset="007", status="collapsed", perplexity=float("inf"), time_ms=None))
    store_run(tmp_path, rows)
    write_reports(tmp_path)
    import_tables([tmp_path / "reports" / f"m{suffix}"], tmp_path / "again")
    columns = ["dataset", "bits", "params", "status", "perplexity"]
    ours, back = (
        load_results(f)[columns].sort_values(columns, ignore_index=True)
        for f in (tmp_path, tmp_path / "again")
    )
    pd.testing.assert_frame_equal(back, ours, rtol=1e-5 if suffix == ".md" else 0, atol=0)


def test_a_speech_table_is_ranked_by_wer(tmp_path):
    scores = [("base", 32, 0.15), ("woq", 8, 0.16), ("woq", 4, 0.3), ("woq", 2, 1.0)]
    lines = [
        [0, bits, 0, "speech", method, "w", "fixed", bits, bits, 0, 1, wer] for method, bits, wer in scores
    ]
    text = "".join("\t".join(map(str, line)) + "\n" for line in [TABLE_COLUMNS, *lines])
    assert import_tables([save(tmp_path, text)], tmp_path)[0].collapsed == 1
    assert pick(find_rankings(tmp_path, "w", None, None)[0], Goal()).row["bits"] == 8


def test_the_reference_tables(tmp_path, shared):
    files = sorted((shared / "reference-tables").iterdir())
    assert "Added 414 rows, 230 of them collapsed" in quantsweep("import", *files, "--results", tmp_path).out
    assert "Added 0 rows" in quantsweep("import", *files, "--results", tmp_path).out
    assert load_results(tmp_path)["status"].value_counts().to_dict() == {"collapsed": 230, "ok": 184}

    reports, source = tmp_path / "reports" / "imported", shared / "reference-tables"
    for name in ("phi_nlr.tsv", "tinyllama_nlr_t_lin.tsv"):
        assert (reports / name).read_text().splitlines() == (source / name).read_text().splitlines()
    table = [
        line for line in (reports / "llama3_norm_nlr.md").read_text().splitlines() if line.startswith("|")
    ]
    assert " ".join(table).split() == (source / "llama3_norm_nlr.md").read_text().split()

    answer = quantsweep("best", "--model", "llama3", "--max-bits", 4, "--results", tmp_path, "--json")
    (best,) = (ranking["best"] for ranking in json.loads(answer.out))
    assert (best["method"], best["bits"], round(best["accuracy"], 4)) == ("ao_woq", 4, 0.4278)
