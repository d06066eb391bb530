"""Keeps access tokens out of rows, manifests, logs and messages."""

import os
import re

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY)$")
_SECRET_TEXT = re.compile(
    r"\bhf_[A-Za-z0-9]{30,}"  # a Hugging Face token
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|(?<=://)[^/\s@]+(?=@)"  # the user and password of a URL
    r"|(?<=Signature=)[^&\s'\"]+"  # of a signed download link
)
_SHORTEST_SECRET = 8


def redact(text: str) -> str:
    """Removes this process's secrets from the text, and anything else that looks like a token."""
    for name in os.environ:
        if _SECRET_NAME.search(name) and len(value := os.environ[name].strip()) >= _SHORTEST_SECRET:
            text = text.replace(value, "[redacted]")
    return _SECRET_TEXT.sub("[redacted]", text)
