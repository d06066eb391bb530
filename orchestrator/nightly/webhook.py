"""Tells a Slack-compatible webhook that a night went wrong."""

import html
import json
import os
import sys
import threading
import urllib.error
import urllib.request
from collections.abc import Sequence
from contextlib import suppress

from orchestrator.redact import redact

URL_VARIABLE = "QUANTSWEEP_WEBHOOK_URL"
TIMEOUT_S = 10.0
_MOST_LINES = 15
_LONGEST_LINE = 400


def notify(headline: str, lines: Sequence[str] = ()) -> None:
    """Posts a summary if the environment names a webhook. A failure gives a warning, which never shows the URL."""
    url = os.environ.get(URL_VARIABLE, "").strip()
    if not url:
        return
    shown = [f"• {' '.join(line.split())[:_LONGEST_LINE]}" for line in lines[:_MOST_LINES]]
    shown += [f"… and {len(lines) - _MOST_LINES} more"] if len(lines) > _MOST_LINES else []
    # Slack reads &, < and > as control characters, with which a label could ping a whole channel.
    text = html.escape(redact("\n".join([headline, *shown])), quote=False)
    body = json.dumps({"text": text, "mrkdwn": False}).encode()

    # A socket's timeout is per read, so only a thread bounds a server that answers drop by drop.
    outcome: list[str | None] = []
    sender = threading.Thread(target=lambda: outcome.append(_post(url, body)), daemon=True)
    sender.start()
    sender.join(TIMEOUT_S)
    if problem := outcome[0] if outcome else f"no answer in {TIMEOUT_S:g} s":
        with suppress(OSError):  # the terminal may have hung up
            print(f"warning: the webhook in {URL_VARIABLE} was not told: {problem}", file=sys.stderr)


def _post(url: str, body: bytes) -> str | None:
    if not url.lower().startswith(("http://", "https://")):
        return "it is not an http or https URL"
    try:
        request = urllib.request.Request(
            url, body, {"Content-Type": "application/json", "User-Agent": "quantsweep"}
        )
        with urllib.request.urlopen(request, timeout=2 * TIMEOUT_S) as response:
            return None if response.url == request.full_url else "it redirects, which drops the message"
    except urllib.error.HTTPError as error:
        return f"it answered with status {error.code}"
    except Exception as error:  # noqa: BLE001 - nothing here may fail the sweep, and messages may quote the URL
        cause = getattr(error, "reason", error)
        return getattr(cause, "strerror", None) or type(cause).__name__
