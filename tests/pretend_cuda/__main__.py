"""Runs a `quantsweep` command on the pretend device. One that starts workers needs `--in-process`."""

from orchestrator.cli import main
from tests.pretend_cuda import pretend_cuda

with pretend_cuda():
    main()
