import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.tiny import tiny_model, write_text

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


RAY_FILES = {"test_cluster.py", "test_crew_on_nodes.py", "test_doctor.py", "test_embedded.py"}
# These start first, so that neither process is left with a long file at the end.
LONG_FILES = {*RAY_FILES, "test_gpu_costs.py", "test_triton.py"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A file stays in one process. Those that start Ray take turns, as Ray gives up on a slow start."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            item.add_marker(pytest.mark.xdist_group("ray" if item.path.name in RAY_FILES else item.path.stem))
        items.sort(key=lambda item: item.path.name not in LONG_FILES)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the tests out of the user's own cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTSWEEP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder with data/wikitext-2, data/librispeech and reference-tables, which we do not distribute."""
    folder = os.environ.get("QUANTSWEEP_SHARED")
    if not folder or not Path(folder).is_dir():
        pytest.skip("QUANTSWEEP_SHARED does not name the folder of reference data")
    return Path(folder)


@pytest.fixture(scope="session")
def llama_dir(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("models") / "llama", "llama")


@pytest.fixture(scope="session")
def gpt2_dir(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("models") / "gpt2", "gpt2")


@pytest.fixture(scope="session")
def whisper_dir(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("models") / "whisper", "whisper")


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("data") / "notes.txt")


@pytest.fixture(scope="session")
def calibration_file(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("data") / "other.txt", seed=1)
