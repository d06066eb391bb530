"""`quantsweep`, with the stand-in session in its workers."""

from dataclasses import replace

import orchestrator.run
from orchestrator.cli import main
from tests.orchestrator.standin import SESSION

real_execute = orchestrator.run.execute


def execute(spec, options):
    return real_execute(spec, replace(options, session=SESSION))


if __name__ == "__main__":
    orchestrator.run.execute = execute
    main()
