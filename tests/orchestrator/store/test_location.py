from pathlib import Path

import pytest

from orchestrator import load_results, run_sweep
from orchestrator.store import StoreError
from tests.orchestrator.command import quantsweep
from tests.orchestrator.rows import row, store_run

COMMANDS = ["run s", "plan s", "status", "report", "import t", "best", "nightly s", "compare", "accept r"]


@pytest.mark.parametrize("command", [*COMMANDS, "export a b", "schedule add s --print cron", "merge a"])
def test_every_command_refuses_a_bucket(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    done = quantsweep(*command.split(), "--results", "s3://bucket/results")
    assert (done.code, "not supported" in done.err, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize("url", ["gs://b/r", Path("s3://b/r"), "simplecache::s3://b", "file://other/r"])
def test_python_refuses_it_too(url):
    for call in (load_results, lambda results: run_sweep({}, results)):
        with pytest.raises(StoreError, match="URL"):
            call(url)


def test_a_file_url_is_its_folder(tmp_path, monkeypatch):
    store_run(folder := tmp_path / "s3:" / "my results", [row()])
    monkeypatch.chdir(tmp_path)
    for name in (folder.as_uri(), f"file://localhost{folder}", "./s3:/my results"):
        assert len(load_results(name)) == 1
        assert quantsweep("status", "--results", name).code == 0
