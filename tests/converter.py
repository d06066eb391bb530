"""llama.cpp's own converter, from the folder that QUANTSWEEP_LLAMA_CPP_SOURCE names."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

# It knows tokenizers by a hash, and so is told that a tiny one is GPT-2's. One process converts all the models.
_SCRIPT = """
import sys, convert_hf_to_gguf as program, conversion.base as base
from pathlib import Path

base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
start = base.TextModel.__init__

def started(self, *arguments, **options):
    start(self, *arguments, **options)
    self.set_vocab = self._set_vocab_gpt2

base.TextModel.__init__ = started
for job in sys.argv[1:]:
    folder, *options = job.split("\\n")
    sys.argv = ["", folder, "--outfile", folder + ".gguf", "--outtype", "f32", *options]
    try:
        program.main()
    except (Exception, SystemExit) as error:
        print(folder, repr(error)[:500])
        Path(folder + ".gguf").unlink(missing_ok=True)
"""


def converted(jobs):
    """Converts each folder, with its options, to a float32 file beside it. One that fails gets no file."""
    if not (source := os.environ.get("QUANTSWEEP_LLAMA_CPP_SOURCE")):
        pytest.skip("QUANTSWEEP_LLAMA_CPP_SOURCE does not name llama.cpp's source")
    jobs = dict(sorted(jobs.items(), key=lambda job: job[1]))  # an option may stay on for the jobs after it
    done = subprocess.run(
        [sys.executable, "-B", "-c", _SCRIPT, *("\n".join(map(str, [f, *each])) for f, each in jobs.items())],
        capture_output=True,
        text=True,
        cwd=source,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([source, str(Path(source, "gguf-py"))])},
    )
    assert done.returncode == 0, done.stderr[-3000:]
    print(done.stdout)
    return {folder: Path(f"{folder}.gguf") for folder in jobs}
