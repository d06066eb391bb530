import sys
from pathlib import Path

import pytest

from orchestrator import load_results, run_sweep
from orchestrator.store import StoreError
from orchestrator.store.location import locate
from tests.orchestrator.command import quantsweep
from tests.orchestrator.rows import row, store_run

COMMANDS = ["run s", "plan s", "status", "report", "import t", "best", "nightly s", "compare", "accept r"]


@pytest.mark.parametrize("command", [*COMMANDS, "export a b", "schedule add s --print cron", "merge a"])
def test_every_command_refuses_an_unknown_scheme(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    done = quantsweep(*command.split(), "--results", "az://bucket/results")
    assert (done.code, "s3:// or gs://" in done.err, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize(
    "url",
    [
        Path("az://b/r"),
        "simplecache::s3://b",
        "file://other/r",
        "s3://",
        "s3:///r",
        "s3://id:key@b/r",
        "s3://host:9000/r",
        "s3://b/r?x=1",
        "gs://b/r#1",
        "s3://b/../r",
        "s3://b//r",
        "s3://b/r\n",
    ],
)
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


@pytest.mark.parametrize("url", ["s3://b/my results", "S3://b/my results/", Path("s3://b/my results")])
def test_a_bucket_has_one_name(url):
    assert str(locate(url) / "trials") == "s3://b/my results/trials"


@pytest.mark.parametrize("scheme, module, extra", [("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs")])
def test_a_missing_client_is_named_with_its_extra(monkeypatch, scheme, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    done = quantsweep("status", "--results", f"{scheme}://bucket/results")
    assert (done.code, f"pip install 'quantsweep[{extra}]'" in done.err) == (2, True)
