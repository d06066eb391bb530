"""The manual's table of families and runtimes is what the product does."""

import pytest

from tests.families import FAMILIES
from tests.families_table import asked, built, printed, takes
from tests.llama_cpp import run

ADVICE = "run `python -m tests.families_table`"


def test_the_families_that_need_no_template_are_those_of_the_table(tmp_path):
    found = {family: takes(built(tmp_path, family), "llama.cpp") for family in FAMILIES}
    assert found == {family: cells[0] == "yes" for family, cells in printed().items()}, ADVICE


@pytest.mark.slow
def test_the_whole_table_is_true(tmp_path):
    run("llama-perplexity", "--version")
    assert printed() == asked(tmp_path), ADVICE
