import socket

import pytest

from orchestrator.nightly import webhook as module
from orchestrator.nightly.webhook import URL_VARIABLE, notify


def test_the_summary_is_short_and_cannot_ping_or_leak(webhook, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "very-secret-token")
    notify("<!channel> & co", ["failed with very-secret-token", *map(str, range(100))])
    (text,) = webhook.texts
    assert text.startswith("&lt;!channel&gt; &amp; co\n• failed with [redacted]\n")
    assert text.endswith("and 86 more")


@pytest.mark.parametrize(
    ("trouble", "told"),
    [
        ("error", "status 500"),
        ("hang", "no answer"),
        ("dead", "refused"),
        ("typo", "not an http"),
        ("space", "InvalidURL"),
    ],
)
def test_trouble_is_a_warning_without_the_url(webhook, monkeypatch, capsys, trouble, told):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        urls = {
            "dead": f"http://127.0.0.1:{deaf.getsockname()[1]}/s3cr3t",
            "typo": "127.0.0.1/s3cr3t",
            "space": f"http://127.0.0.1:{webhook.server_port}/s3cr3t path",
        }
        if trouble in urls:
            monkeypatch.setenv(URL_VARIABLE, urls[trouble])
        if trouble == "hang":
            monkeypatch.setattr(module, "TIMEOUT_S", 0.5)
            webhook.may_answer.clear()
        webhook.status = 500
        notify("bad night")
    warning = capsys.readouterr().err
    assert told in warning and "s3cr3t" not in warning
