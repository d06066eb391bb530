"""A real sweep of a tiny model, and the commands that run its nights."""

import json
import shutil
from pathlib import Path

from orchestrator.store import load_results
from tests.orchestrator.command import quantsweep


class Sweep:
    def __init__(self, folder, llama_dir, text):
        self.model, self.text = shutil.copytree(llama_dir, folder / "tiny"), Path(shutil.copy(text, folder))
        self.spec, self.results = folder / "s.json", folder / "results"
        self.write()

    def write(self, window=64, time=1000, bits=(4, 8), **more):
        """Time is left to chance on a test machine, unless a test is about it."""
        spec = {"models": ["./tiny"], "datasets": [str(self.text)], "eval": {"window": window}}
        spec |= {"methods": [{"method": "woq", "bits": bits}], "tolerances": {"time": time}}
        self.spec.write_text(json.dumps(spec | more))

    def __call__(self, *arguments):
        return quantsweep(*arguments, "--results", self.results)

    def night(self, *options):
        return self("nightly", self.spec, "--in-process", *options)

    def rows(self):
        return load_results(self.results, latest=False)

    def page(self):
        return (self.results / "reports" / "tiny.html").read_text()
