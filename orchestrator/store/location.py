"""The folder that a user's name for the results stands for."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from orchestrator.store.files import StoreError

_URL = re.compile(r"\s*([A-Za-z][\w+.:-]*?):(/.*)", re.DOTALL)  # one slash, since `Path` drops the second


def results_folder(results: str | os.PathLike[str]) -> Path:
    """Takes a path or a `file://` URL, and refuses any other URL."""
    text = os.fspath(results)
    if not (url := _URL.fullmatch(text)):
        folder = Path(os.path.expanduser(text))
        return folder.absolute() if _URL.fullmatch(str(folder)) else folder  # as with ./s3:/old
    scheme, path = url.groups()
    if scheme.lower() != "file":
        raise StoreError(
            f"results cannot be kept at a URL that starts with {scheme}://, because buckets and other remote "
            "stores are not supported; name a local or mounted folder"
        )
    if path.startswith("//"):
        host, slash, rest = path[2:].partition("/")
        path = slash + rest if host.lower() in ("", "localhost") else ""
    if not path or "\0" in (path := unquote(path, errors="surrogateescape")):
        raise StoreError("a file:// URL must name a folder of this machine, as in file:///data/results")
    return Path(path)
