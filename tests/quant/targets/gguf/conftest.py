import functools

import pytest

from tests.converter import converted
from tests.families import BUILT_IN, TEMPLATED, add_draft_head, tiny_family
from tests.llama_cpp import sample_text


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Gives a family's tiny model, which no test may change."""
    root = tmp_path_factory.mktemp("families")

    @functools.cache
    def build(family):
        folder = tiny_family(root / family.replace(" ", "-"), family)
        return add_draft_head(folder) if family.startswith("Qwen3.5") else folder

    return build


@pytest.fixture(scope="session")
def converters(folder_of):
    """The file that llama.cpp's converter makes of each family."""
    families = [*BUILT_IN, *TEMPLATED]
    files = converted({folder_of(each): ["--no-mtp"] * (each == "Qwen3-Next") for each in families})
    return {family: files[folder_of(family)] for family in families}


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    """Text to score, and text to calibrate on."""
    folder, words = tmp_path_factory.mktemp("texts"), sample_text().split(" ")
    (folder / "test.txt").write_text(" ".join(words[:600]))
    (folder / "other.txt").write_text(" ".join(reversed(words[600:])))
    return folder / "test.txt", folder / "other.txt"
