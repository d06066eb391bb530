"""A private Ray on this machine, which listens and connects on loopback only."""

import contextlib
import logging
import os
import secrets
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from orchestrator.cluster import janitor
from quant.errors import DeviceError

# Ray's sockets live in its folder, and a socket's path is short.
_LONGEST_PARENT = 28


@contextlib.contextmanager
def environment(values: Mapping[str, str | None]) -> Iterator[None]:
    """Sets environment variables within the block. A value of None unsets the variable."""

    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in values}
    apply(values)
    try:
        yield
    finally:
        apply(before)


@contextlib.contextmanager
def loopback_settings() -> Iterator[None]:
    """Makes this process, and the Ray processes that it starts, keep to loopback under a fresh token."""
    settings = {
        "RAY_ADDRESS": None,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or 127.0.0.1 is replaced by the routable address
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` uploads the current folder
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    # Imported first, so that what it reads at import is right for a later run that joins a cluster.
    from ray._private import ray_constants

    switches = ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV")
    before = {name: getattr(ray_constants, name) for name in switches}
    try:
        with environment(settings):
            vars(ray_constants).update(dict.fromkeys(switches, False))
            _reread_token()
            yield
    finally:
        vars(ray_constants).update(before)
        _reread_token()


def _reread_token() -> None:
    """Makes Ray forget the authentication mode and token, which it otherwise reads once in a process."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


@contextlib.contextmanager
def silenced_ray() -> Iterator[None]:
    """Stops Ray from printing each worker's death on standard output, which it does whatever `log_to_driver` says."""
    from ray._private import worker

    worker._worker_logs_enabled = False
    try:
        # Ray also points `breakpoint()` at its own debugger, for good.
        with environment({"PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT")}):
            yield
    finally:
        worker._worker_logs_enabled = True


@contextlib.contextmanager
def private_home(folder: Path) -> Iterator[None]:
    """Gives a starting head a HOME with a bootstrap file, without which Ray contacts cloud metadata addresses."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    with environment({"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase()}):
        yield


def make_ray_folder() -> Path:
    """A new private folder with a name short enough for Ray's sockets."""
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    return Path(tempfile.mkdtemp(prefix="qs-", dir=parent if len(parent) <= _LONGEST_PARENT else "/tmp"))


@contextlib.contextmanager
def embedded_ray(cpus: int, gpus: int, logical: bool = False) -> Iterator[None]:
    """Starts Ray, and leaves none of its processes or files behind. Workers must be given the real HOME."""
    folder = make_ray_folder()
    cleaner = subprocess.Popen(
        [sys.executable, "-P", janitor.__file__, str(folder)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
    )
    others = set(psutil.Process().children())

    def hand_over(processes: list[psutil.Process]) -> None:
        assert cleaner.stdin is not None
        with contextlib.suppress(OSError):
            cleaner.stdin.writelines(f"{process.pid}\n" for process in janitor.with_children(processes))
            cleaner.stdin.flush()

    # Workers import what the driver can, plug-in methods among it.
    inherited: dict[str, str | None] = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    if logical:
        inherited["CUDA_VISIBLE_DEVICES"] = None  # Ray hands out no more GPUs than this lists
    started: list[psutil.Process] = []
    with contextlib.ExitStack() as stack:
        stack.callback(cleaner.communicate)
        stack.enter_context(loopback_settings())
        stack.enter_context(silenced_ray())
        import ray

        stack.callback(ray.shutdown)
        stack.callback(hand_over, started)  # by then, with the workers
        try:
            with private_home(folder), environment(inherited):
                ray.init(
                    address="local",
                    num_cpus=cpus,
                    num_gpus=gpus,
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    _node_ip_address="127.0.0.1",
                    _temp_dir=str(folder),
                )
        except Exception as error:
            raise DeviceError(f"Ray did not start: {error}. Use --in-process to run without Ray") from error
        finally:
            started += [child for child in psutil.Process().children() if child not in others]
            hand_over(started)
        yield
