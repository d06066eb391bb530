"""The `pydoc` preset is the language reference that ships with Python, so it needs no download."""

from quant.errors import InputError, suggest

_SPLITS = ("test", "validation")


def read_pydoc(split: str) -> list[str | None]:
    """Returns the paragraphs of prose in one split.

    Topics go to the two splits in turn. A paragraph that several topics share is used only once.
    """
    from pydoc_data.topics import topics

    if split not in _SPLITS:
        raise InputError(f"pydoc has no split {split!r}; {suggest(split, _SPLITS)}")
    seen: set[tuple[str, ...]] = set()
    paragraphs: list[str | None] = []
    for number, topic in enumerate(sorted(topics)):
        for paragraph in topics[topic].split("\n\n"):
            words = paragraph.lower().split()
            prose = len(words) >= 8 and sum(word.isalpha() for word in words) >= len(words) / 2
            runs = {tuple(words[start : start + 16]) for start in range(max(1, len(words) - 15))}
            if prose and seen.isdisjoint(runs):
                seen |= runs
                if _SPLITS[number % 2] == split:
                    paragraphs.append(" ".join(paragraph.split()))
    return paragraphs
