"""Writes the current format's fixture: `python -m tests.orchestrator.store.make_fixture`.

Never run it for a format that has been released: that fixture stands for the files that users have.
"""

import shutil
from pathlib import Path

from orchestrator.store.schema import FORMAT_VERSION
from tests.orchestrator.rows import row, store_run

if __name__ == "__main__":
    folder = Path(__file__).with_name(f"format-{FORMAT_VERSION}")
    shutil.rmtree(folder, ignore_errors=True)
    store_run(folder, [row("base"), row(bits=4), row(bits=3, status="failed", error="out of memory")])
