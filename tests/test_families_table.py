"""The manual's table of families and runtimes is what the product does."""

from tests.families_table import asked, printed
from tests.llama_cpp import run


def test_the_table_is_true(tmp_path):
    run("llama-perplexity", "--version")
    assert printed() == asked(tmp_path), "run `python -m tests.families_table`"
