"""What the browser tests share: writing a page, and reading it as a user would."""

from orchestrator.report import write_reports
from tests.orchestrator.rows import store_run


def page_of(results, rows, nights=1):
    """Stores the rows of model `m`, and returns its page."""
    for night in range(nights):
        store_run(results, rows, night)
    return write_reports(results)[-1].with_name("m.html")


def follow(page, link):
    """Clicks a link, and waits until the next page has run its scripts."""
    with page.expect_event("load"):
        page.get_by_role("link", name=link).click()


def texts(page, selector):
    """The text of every match that is shown."""
    return page.eval_on_selector_all(
        selector, "nodes => nodes.filter((node) => node.checkVisibility()).map((node) => node.textContent)"
    )


def column(page, heading):
    place = texts(page, "#trials thead th").index(heading) + 1
    return texts(page, f"#trials tbody tr:first-child > :nth-child({place})")


def shown_trials(page):
    return page.eval_on_selector_all(
        "#trials tbody:not([hidden])", "rows => rows.map((r) => r.dataset.trial)"
    )


def copy(page, snippet):
    """Presses a snippet's button, and returns what the clipboard then holds."""
    button = page.locator(f"{snippet}:visible button")
    button.click()
    button.get_by_text("Copied").wait_for()
    return page.evaluate("navigator.clipboard.readText()")
