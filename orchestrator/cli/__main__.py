"""`python -m orchestrator.cli` is `quantsweep`."""

from orchestrator.cli import main

main()
