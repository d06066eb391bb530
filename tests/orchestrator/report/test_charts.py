"""The charts in a real browser, under a real mouse, finger and keyboard."""

import math

import pytest

from orchestrator.report import write_reports
from tests.orchestrator.command import quantsweep
from tests.orchestrator.query.test_shipping import filed
from tests.orchestrator.report.pages import page_of, texts
from tests.orchestrator.rows import comb, row, store_run

FUNCTIONS = ("asinh", "log", "erf", "tanh", "atan", "sqrt", "sinh")
PILE = [filed(comb(name, kl=0.1), 100.0, position_kl=[0.1]) for name in FUNCTIONS]  # all at one place
BROKEN = {"status": "collapsed", "error": "broken"}
ROWS = [row("base"), filed(row(bits=8), 165.0, growth=1.5), *PILE, filed(row(bits=2, **BROKEN), 70.0)]
CHARTS = "figure .chart:visible"
ENTRIES = "#tip > [data-key]"


def places(chart, selector):
    """The middle of each match on the screen."""
    chart.evaluate("chart => chart.scrollIntoView({block: 'center'})")
    boxes = chart.locator(selector).evaluate_all(
        "nodes => nodes.map((n) => n.getBoundingClientRect().toJSON())"
    )
    return [(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2) for box in boxes]


def found(page):
    return page.get_attribute("#trials .found", "data-trial")


@pytest.mark.parametrize("screen", [pytest.param("desktop", marks=pytest.mark.slow), "phone"])
def test_a_click_or_a_tap_names_every_point_and_finds_its_row(visit, tmp_path, screen):
    page = visit(page_of(tmp_path, ROWS, nights=2), screen)
    press = page.touchscreen.tap if screen == "phone" else page.mouse.click
    charts, named = page.locator(CHARTS).all(), []
    for chart, points in [(charts[0], "[data-tip]"), (charts[1], "[data-tip]"), (charts[3], ".mark")]:
        named.append(set())
        for place in set(places(chart, points)):
            press(*place)
            named[-1] |= set(texts(page, ENTRIES))
            tip = page.locator("#tip").bounding_box()
            assert tip["x"] >= 0 and tip["x"] + tip["width"] <= page.viewport_size["width"]
            page.keyboard.press("Escape")
    # Every quantized trial, the best of each method and width, and five trials on two nights.
    assert [len(tips) for tips in named] == [len(ROWS) - 1, 2, 5 * 2]
    assert "woq, 8 bits\nKL 0.002500 · 165.0 MB · 8.02 bits" in named[0]
    assert "woq, 2 bits\ncollapsed: broken" in named[0]
    assert "base\n2025-01-02 02:00 UTC: 20.0000" in named[2]

    page.fill("[name=search]", "woq")
    press(*places(charts[0], f"[data-key='{PILE[0]['trial_key']}']")[0])
    entry = page.locator(ENTRIES, has_text="(sqrt)")
    entry.tap() if screen == "phone" else entry.click()
    assert found(page) == PILE[FUNCTIONS.index("sqrt")]["trial_key"]
    assert 0 < page.locator("#trials .found").bounding_box()["y"] < page.viewport_size["height"]


def test_hovering_names_the_nearest_point_and_counts_a_pile(visit, tmp_path):
    page = visit(page_of(tmp_path, ROWS))
    chart = page.locator(CHARTS).first
    x, y = places(chart, f"[data-key='{ROWS[1]['trial_key']}']")[0]
    page.mouse.move(x - 12, y - 5)
    assert [tip.splitlines()[0] for tip in texts(page, ENTRIES)] == ["woq, 8 bits"]
    page.mouse.move(*places(chart, f"[data-key='{PILE[0]['trial_key']}']")[0])
    assert texts(page, "#tip p") == ["7 points here. Click to list them all."]
    page.mouse.move(1, 1)
    assert texts(page, "#tip") == []


def test_tab_reaches_every_chart_and_the_arrows_every_point(visit, tmp_path):
    page = visit(page_of(tmp_path, ROWS, nights=2))
    page.focus(".answer:visible summary")
    counts = []
    while page.keyboard.press("Tab") or not page.locator("#filters :focus").count():
        tips = []
        while (tip := texts(page, ENTRIES)) and tip not in tips:
            tips.append(tip)
            page.keyboard.press("ArrowRight")
        counts += [len(tips)] if tips else []  # the links in tables are stops too
    size, bits, positions, heat, history = len(ROWS) - 1, 2, 9 + 5, len(PILE), 5 * 2
    assert counts == [size, bits, positions, heat, history, history, history]

    page.locator(CHARTS).first.focus()
    page.keyboard.press("End")
    page.keyboard.press("Enter")
    assert found(page) == ROWS[1]["trial_key"] == page.get_attribute("tbody:focus-within", "data-trial")


@pytest.mark.parametrize("screen", ["desktop", pytest.param("phone", marks=pytest.mark.slow)])
def test_collapsed_trials_lie_past_the_worst_kl_and_do_not_stretch_the_axis(visit, tmp_path, screen):
    scores = [0.0, -1.0, math.nan, math.inf, -math.inf, 1e308, None]
    broken = [
        comb(function, **BROKEN, kl_divergence=score, perplexity=score)
        for function, score in zip(FUNCTIONS, scores, strict=True)
    ]
    broken.append(row(bits=3, kl=math.nan))  # `ok`, as an earlier release could store it
    store_run(tmp_path, [row("base"), row(bits=4), row(bits=6), row(bits=8)], night=-1)
    rows = [row("base"), row(bits=4), row(bits=6, **BROKEN, perplexity=1.1), row(bits=8, perplexity=math.inf)]
    page = visit(page_of(tmp_path, [*rows, *broken]), screen)
    size, bits, history = page.locator(CHARTS).all()[:3]
    working, crosses = ([y for _, y in places(size, f"{kind}[data-key]")] for kind in (".mark", ".cross"))
    assert len(crosses) == len(broken) + 1 and max(crosses) < min(working) - 10
    assert max(working) - min(working) > 150
    assert len(places(bits, "[data-key]")) == 2
    assert "NaN" not in page.inner_html("main") and 'nan"' not in page.inner_html("main")
    crosses, axis = places(history, ".cross"), places(history, ".grid")
    assert crosses and max(y for _, y in crosses) < min(y for _, y in axis)


def test_a_huge_score_that_was_stored_as_ok_lies_at_the_bad_end(visit, tmp_path):
    store_run(tmp_path, [row("base"), row()], night=-1)
    rows = [row(kl_divergence=1e308, perplexity=1e308), row(bits=6), row(bits=8, kl_divergence=5e-324)]
    page = visit(page_of(tmp_path, [row("base"), *rows]))
    for chart in page.locator(CHARTS).all()[:2]:
        huge, usual, tiny = (places(chart, f"[data-key='{made['trial_key']}']")[0][1] for made in rows)
        assert huge < usual < tiny


def test_where_higher_is_better_collapsed_trials_lie_below(visit, tmp_path):
    lines = [
        "accuracy bits clip dataset method model params peak_mem_alloc_mb peak_mem_reserv_mb perplexity time_ms wer"
    ]
    for method, bits, accuracy, perplexity in [
        ("base", 32, 0.4, 6),
        ("woq", 8, 0.39, 6.1),
        ("woq", 4, 0.3, 9),
        ("comb_1", 4, 0.001, 1.1),
    ]:
        params = "----" if method == "base" else "fixed"
        lines.append(
            f"{accuracy} {bits} 0 wiki {method} m {params} {100 * bits} {100 * bits} {perplexity} 9 0"
        )
    (tmp_path / "old.tsv").write_text("\n".join(lines).replace(" ", "\t"))
    assert quantsweep("import", tmp_path / "old.tsv", "--results", tmp_path / "results").code == 0
    index = write_reports(tmp_path / "results")[-1]
    page = visit(index.parent / "imported" / "old.html")
    page.select_option("[name=limit]", "min-accuracy")
    for least, heading in {
        0.3: "Ship woq, 4 bits",
        0.31: "Ship woq, 8 bits",
        0.4: "Nothing reaches accuracy 0.4",
    }.items():
        page.fill("[name=budget]", str(least))
        assert texts(page, ".verdict h2, .bound") == ["at least", heading]
    chart = page.locator(CHARTS).first
    [(_, cross)] = places(chart, ".cross[data-key]")
    assert cross > max(y for _, y in places(chart, ".mark[data-key]")) + 10
