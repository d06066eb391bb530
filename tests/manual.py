"""The manual's pages, and the examples in them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", ROOT / "ARCHITECTURE.md", *sorted((ROOT / "docs").rglob("*.md"))]
}
_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.S | re.M)
_BEFORE_A_COMMAND = re.compile(r"\w+=.*|--")


def blocks(page, *languages):
    """The language and text of each fenced block. One without a language counts as `sh`."""
    found = [(language or "sh", text) for language, text in _FENCE.findall(PAGES[page])]
    return [block for block in found if not languages or block[0] in languages]


def prose(page):
    return _FENCE.sub("", PAGES[page])


def shell_lines(block):
    """The words of each line, without its comment."""
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines())
    return [words for words in lines if words]


def arguments_of_quantsweep(words):
    """What a shell line passes to `quantsweep`, up to a pipe or redirection, or None if it runs something else."""
    if "quantsweep" not in words:
        return None
    at = words.index("quantsweep")
    if at and words[0] != "srun" and not _BEFORE_A_COMMAND.fullmatch(words[at - 1]) and words[at - 1] != "$":
        return None
    end = next((n for n, word in enumerate(words) if n > at and word in {">", "|", "&&", "||"}), len(words))
    return words[at + 1 : end]
