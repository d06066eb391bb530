"""The whole page in a real browser: its table, its filter, its labels and its width."""

import pytest

from orchestrator.report import write_reports
from tests.orchestrator.query.test_shipping import shipping_rows
from tests.orchestrator.report.pages import column, follow, page_of, shown_trials, texts
from tests.orchestrator.rows import comb, large_sweep, row, store_run


def test_500_rows(visit, tmp_path):
    rows = large_sweep()
    page = visit(page_of(tmp_path, rows, nights=3))
    ok = sorted(r["kl_divergence"] for r in rows if r["status"] == "ok")
    failed = sum(r["status"] == "failed" for r in rows)
    headings = texts(page, "h2")
    assert headings[0].startswith("Ship ")
    assert headings[1:4] == ["Quality against size", "Quality against bits", "Function × bits"]
    assert page.locator(".chart").first.locator("[data-key]").count() == 500 - failed - 1
    assert page.locator(".wide .error").count() == 6 + 2 + 5 + 5
    assert page.locator(".history .trend").first.evaluate("line => line.points.length") == 3

    for expected in (ok, ok[::-1]):
        page.click("#trials th button:text-is('KL')")
        shown = column(page, "KL")
        assert len(shown) == 500
        assert [float(kl) for kl in shown[: len(ok)]] == pytest.approx(expected, rel=0.005)
        assert set(column(page, "Rank")[len(ok) :]) == {"–"}
    page.fill("[name=search]", "ASINH nlr_t_lin")
    assert sorted(column(page, "Bits")) == ["4", "5", "6", "7", "8"]
    page.fill("[name=search]", "")
    page.select_option("[name=status]", "failed")
    assert ["out of memory" in note for note in column(page, "Note")] == [True] * failed
    page.select_option("[name=status]", "")
    page.check("[name=front]")
    assert sorted(column(page, "Bits")) == ["3", "4", "5", "6", "7", "8"]
    page.select_option("select.recipe", "ones_naive")
    assert len(texts(page, ".heat tbody tr")) == 19 + 1 and len(texts(page, ".heat thead th")) == 5


def test_the_filter_finds_every_name_that_the_page_prints(visit, tmp_path):
    rows = [
        *shipping_rows(),
        row(options={"group_size": 64, "clip": 0.01}),
        comb("log(sin)", 5),
        comb("square", 5),
        comb(options={"weighted": True, "rounding": "gptq"}),
        comb(options={"weighted": True, "rounding": "gptq"}, calibration="my [a+] (other) ünï.txt", kl=0.001),
        comb("log", status="collapsed", error="broken"),
        comb("erf", status="failed", error="out of memory"),
    ]
    page = visit(page_of(tmp_path, rows, nights=2), "phone")
    printed = page.evaluate("""() => [
      ...all("[data-key][data-tip]").map((node) => [node.dataset.tip.split("\\n")[0], node.dataset.key]),
      ...all("[data-name]").map((node) => [node.dataset.name, node.dataset.key]),
      ...all(".call-out").map((node) => [node.textContent, node.dataset.trial]),
      ...all("[data-pick]").map((node) => [node.querySelector("h2").textContent.slice(5), node.dataset.pick]),
      ...all("tr[data-key]").map((node) => [node.cells[0].textContent, node.dataset.key]),
    ]""")
    assert {key for _, key in printed} == {made["trial_key"] for made in rows}
    assert any(name.endswith("…") for name, _ in printed)
    for name, key in {*map(tuple, printed), *((made["trial_id"], made["trial_key"]) for made in rows)}:
        page.fill("[name=search]", name)
        assert key in (shown := shown_trials(page)) and len(shown) <= 5, name

    others = page.locator(".legend, .key, .heat tbody th, select.recipe option:not(:first-child)")
    for name in set(others.all_text_contents()):
        page.fill("[name=search]", name)
        assert 0 < len(shown_trials(page)) < len(rows), name
    for typed, matches in {
        "comb_1": [9],
        "m on text: woq, 8 bits": [1],
        "LLAMA.CPP": [4, 5, 6],
        "squ": [9],
        "out of memory": [13],
        "(.*": [],
    }.items():
        page.fill("[name=search]", typed)
        assert set(shown_trials(page)) == {rows[index]["trial_key"] for index in matches}, typed


def test_a_phone_shows_readable_charts_and_never_scrolls_sideways(visit, tmp_path):
    long = "W" * 90
    made = [row("base", dataset=long), row(dataset=long), row(bits=8, dataset=long, notes=long)]
    made += [comb(dataset=long, options={"weighted": True}, calibration=long), row(dataset="z")]
    made += [row(bits=3, dataset=long, status="failed", error=long * 5)]
    page = visit(page_of(tmp_path / long, [r | {"device_name": long} for r in made], nights=2), "phone")
    page.tap(".answer:visible summary")
    assert texts(page, "h2")[0] == "Ship woq, 8 bits"
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    sizes = page.locator("figure .chart:visible").evaluate_all(
        "charts => charts.map((chart) => parseFloat(getComputedStyle(chart).fontSize) * chart.getScreenCTM().a)"
    )
    assert len(sizes) == 5 and min(sizes) > 10
    follow(page, "All models")


def test_labels_stay_text_and_each_dataset_has_its_own_ranking(visit, tmp_path):
    label = """</script><img src=x onerror="undefined()"> '#?{{ 7 * 7 }}"""
    rows = [row(model=label, dataset=label, notes=label), row(model=label, bits=8, dataset="z")]
    store_run(tmp_path, [*rows, comb(model=label, dataset=label, status="collapsed", error=label)])
    page = visit(write_reports(tmp_path)[-1])
    follow(page, label)
    assert (page.text_content("h1"), column(page, "Rank")) == (label, ["1", "1", "–"])
    assert texts(page, ".verdict h2") == ["Ship woq, 4 bits"] and label in texts(page, ".caveat")
    page.click(".wide .cross[data-key]")
    assert texts(page, "#tip button")[0].endswith(f"collapsed: {label}")
    page.fill("[name=search]", label)
    assert len(shown_trials(page)) == 3
    page.get_by_role("button", name="z", exact=True).click()
    assert texts(page, ".verdict h2") == ["Ship woq, 8 bits"]
    assert page.locator("img").count() == 0
