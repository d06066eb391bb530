"""Times GGUF files with llama.cpp's own `llama-bench`."""

import json
import subprocess
from pathlib import Path
from typing import NamedTuple

from quant.errors import UnsupportedError

PROMPT_TOKENS, GENERATED_TOKENS = 128, 32
_TIMEOUT = 1800


class Speed(NamedTuple):
    """Tokens per second."""

    prompt: float
    generation: float
    device: str


def time_file(program: str, file: Path) -> Speed:
    """Raises `UnsupportedError` with the cause if the program fails."""
    # The program splits its arguments at commas, so the file is handed over under a name that has none.
    with file.open("rb") as opened:
        command = [program, "-m", f"/dev/fd/{opened.fileno()}", "-o", "json", "-r", "3"]
        command += ["-p", str(PROMPT_TOKENS), "-n", str(GENERATED_TOKENS)]
        try:
            done = subprocess.run(
                command,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TIMEOUT,
                check=True,
                pass_fds=[opened.fileno()],
            )
            prompt, generation = json.loads(done.stdout)
            device = prompt["gpu_info"] or f"{prompt['n_threads']} threads of {prompt['cpu_info']}"
            return Speed(float(prompt["avg_ts"]), float(generation["avg_ts"]), device)
        except (OSError, subprocess.SubprocessError, ValueError, KeyError, TypeError) as error:
            last_words = (getattr(error, "stderr", None) or str(error)).strip().splitlines()[-1:]
            raise UnsupportedError(f"llama-bench failed: {''.join(map(str, last_words))[:300]}") from None
