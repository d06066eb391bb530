"""The folder or the bucket that a user's name for the results stands for."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from orchestrator.store.bucket import Bucket
from orchestrator.store.files import StoreError
from orchestrator.store.folder import Folder
from orchestrator.store.objects import SERVICES, ObjectStore
from orchestrator.store.place import Place
from quant.extras import require_extra

Location = str | os.PathLike[str] | Place
"""The results as a user names them, or as `locate` has found them."""

_URL = re.compile(r"\s*([A-Za-z][\w+.:-]*?):(/.*)", re.DOTALL)  # one slash, since `Path` drops the second
_IN_A_BUCKET = re.compile(r"//?([A-Za-z0-9][\w.-]*(?:/(?!\.\.?(?:/|$))[^/?#]+)*)/*", re.ASCII)


def locate(results: Location) -> Place:
    """Takes a path, or a `file://`, `s3://` or `gs://` URL, and refuses any other URL. It makes no request."""
    if isinstance(results, Place):
        return results
    text = os.fspath(results)
    if not (url := _URL.fullmatch(text)):
        folder = Path(os.path.expanduser(text))
        return Folder(folder.absolute() if _URL.fullmatch(str(folder)) else folder)  # as with ./s3:/old
    scheme, path = url[1].lower(), url[2]
    if scheme == "file":
        return Folder(_local_path(path))
    if scheme not in SERVICES:
        raise StoreError(
            f"results cannot be kept at a URL that starts with {scheme}://; name a folder, or a bucket with "
            "s3:// or gs://"
        )
    if not (key := _IN_A_BUCKET.fullmatch(path)) or not path.isprintable():
        raise StoreError(
            f"a bucket's URL must look like {scheme}://bucket/prefix, without a password, a port, ?, #, .. or "
            "an empty name; credentials and the server's address come from the environment"
        )
    require_extra(SERVICES[scheme].extra, f"keeping results at {scheme}://")
    return Bucket(ObjectStore(scheme), key[1])


def _local_path(path: str) -> Path:
    if path.startswith("//"):
        host, slash, rest = path[2:].partition("/")
        path = slash + rest if host.lower() in ("", "localhost") else ""
    if not path or "\0" in (path := unquote(path, errors="surrogateescape")):
        raise StoreError("a file:// URL must name a folder of this machine, as in file:///data/results")
    return Path(path)
