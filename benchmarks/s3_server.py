"""A real S3 server, SeaweedFS, for benchmarks and tests. It starts only in a network namespace with just loopback.

A cloud client that lacks a setting asks metadata addresses for it, and there no such request can leave the machine.
"""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import fsspec
import psutil

from orchestrator.cluster.embedded import environment

BUCKET = "sweeps"
_ENDPOINT = "http://127.0.0.1:8333"  # the namespace is ours, so every port is free
_START_SECONDS = 120


def weed() -> str | None:
    """SeaweedFS's program, from the folder in QUANTSWEEP_SEAWEEDFS or else from the PATH."""
    return shutil.which("weed", path=os.environ.get("QUANTSWEEP_SEAWEEDFS"))


def isolated(*command: str) -> list[str]:
    """Wraps a command, so that it has a network with only loopback, and mounts of its own."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return [
        "unshare",
        *as_root,
        "--net",
        "--mount",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "sh",
        *command,
    ]


def is_isolated() -> bool:
    """Whether loopback is all that this process can reach."""
    return {name for name, facts in psutil.net_if_stats().items() if facts.isup} == {"lo"}


def why_unavailable() -> str | None:
    """The reason why no server can be started here, if there is one."""
    if not weed():
        return "needs SeaweedFS's `weed`, on the PATH or in the folder that QUANTSWEEP_SEAWEEDFS names"
    if not shutil.which("unshare") or subprocess.run(isolated("true"), capture_output=True).returncode:
        return "needs a network namespace, from `unshare` and `ip`"
    return None


class S3Server:
    """One process with one bucket, whose data outlives the process."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def files(self) -> fsspec.AbstractFileSystem:
        """A client for looking at the objects as they are."""
        return fsspec.filesystem("s3", use_listings_cache=False)

    def start(self) -> None:
        """Returns once the bucket takes objects."""
        options = {
            "dir": self._folder,
            "ip": "127.0.0.1",
            "master.peers": "none",  # so that it holds no election
            "master.telemetry": "false",
            "filer.localSocket": self._folder / "filer.sock",
            "s3": "true",
            "s3.config": self._folder / "users.json",
            "s3.localSocket": self._folder / "s3.sock",
        }
        command = [str(weed()), "server", *(f"-{name}={value}" for name, value in options.items())]
        with (self._folder / "output.txt").open("ab") as log:
            self._process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                socket.create_connection(("127.0.0.1", 8333)).close()
                self.files.makedirs(BUCKET, exist_ok=True)
                self.files.pipe_file(f"{BUCKET}/ready", b"yes")
                return
            time.sleep(0.1)
        raise RuntimeError((self._folder / "output.txt").read_text()[-4000:])

    def kill(self) -> None:
        """Ends the server as `kill -9` does."""
        if self._process:
            self._process.kill()
            self._process.wait()


@contextlib.contextmanager
def s3_server(folder: Path) -> Iterator[S3Server]:
    """While it is open, this process and those that it starts have the server's address and credentials."""
    if not is_isolated():
        raise RuntimeError("the S3 server and its clients run only under `isolated`")
    if not weed():
        raise RuntimeError(why_unavailable())
    key, secret = secrets.token_hex(8), secrets.token_hex(16)
    user = {"name": "tests", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    settings = {
        name: None for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")
    }
    settings |= {
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_ENDPOINT_URL": _ENDPOINT,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    server = S3Server(folder)
    with environment(settings):
        try:
            server.start()
            yield server
        finally:
            server.kill()
