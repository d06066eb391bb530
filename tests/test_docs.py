"""The examples in docstrings run, and the manual's links and specs hold."""

import doctest
import importlib
import re
from pathlib import Path

import pytest
import yaml

from orchestrator import SweepSpec

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
WITH_EXAMPLES = sorted(
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for package in ("quant", "orchestrator")
    for path in (ROOT / package).rglob("*.py")
    if ">>> " in path.read_text(encoding="utf-8")
)
# The plug-in's page is run by its own tests, with the plug-in installed.
SPECS = [
    pytest.param(block, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, block in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text(encoding="utf-8"), re.S))
    if page.stem != "plugins" and "apiVersion" not in block
]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_a_docstrings_examples_give_what_they_show(name):
    result = doctest.testmod(importlib.import_module(name))
    assert result.attempted and not result.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("block", SPECS)
def test_a_spec_or_a_part_of_one_is_valid(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("other.txt").write_text("calibration text")
    Path("chats.jsonl").touch()
    Path("my-lora").mkdir()
    given = yaml.safe_load(block)
    least = {"models": ["phi"], "datasets": ["pydoc"], "methods": [{"method": "woq", "bits": 4}]}
    spec = SweepSpec.from_dict(least | (given if isinstance(given, dict) else {"methods": given}))
    assert len(list(spec.combinations())) > 1
