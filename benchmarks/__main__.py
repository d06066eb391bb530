"""Reruns the benchmarks, each in a process of its own and one at a time.

python -m benchmarks                 all of them, which takes hours on two cores
python -m benchmarks plan scale      only these
python -m benchmarks.tune --help     one, with its options
"""

import argparse
import ast
import subprocess
import sys
import time
from pathlib import Path

# These run in environments of their own, as their first lines say.
_NOT_RUN = {"__main__", "auto_round_peer", "llm_compressor_gptq"}


def available() -> dict[str, str]:
    """Each script's name and first line. They are read, not imported, since some import torch."""
    found = {}
    for path in sorted(Path(__file__).parent.glob("*.py")):
        source = path.read_text(encoding="utf-8")
        if path.stem not in _NOT_RUN and 'if __name__ == "__main__"' in source:
            found[path.stem] = (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]
    return found


def main() -> None:
    scripts = available()
    listing = "\n".join(f"  {name:16}{summary}" for name, summary in scripts.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=listing,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME")
    names = parser.parse_args().names or list(scripts)
    if unknown := [name for name in names if name not in scripts]:
        parser.error(f"there is no {unknown[0]}; choose from {', '.join(scripts)}")
    failed = []
    for name in names:
        print(f"\n== {name}: {scripts[name]}", flush=True)
        started = time.monotonic()
        if subprocess.run(
            [sys.executable, "-m", f"benchmarks.{name}"], cwd=Path(__file__).parents[1]
        ).returncode:
            failed.append(name)
        print(f"({time.monotonic() - started:.0f} s)")
    if failed:
        raise SystemExit(f"failed, or missed a target: {', '.join(failed)}")


if __name__ == "__main__":
    main()
