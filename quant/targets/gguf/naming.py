"""What a GGUF file is called, and how the programs that fetch from the Hub find it by that name. Imports no library.

The Hub knows a file by the last of llama.cpp's file types in its name, and gives Ollama a file by that type or by
its whole name. llama.cpp takes as a tag any part of a name that lies between dashes or dots.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate

from quant.config.gguf_types import MIX_NAMES, canonical_mix

# llama.cpp's file types are named after its mixes. These block types have no mix of their name that is mostly them.
_PLAINEST_MIX = {"Q3_K": "Q3_K_S", "Q4_K": "Q4_K_S", "Q5_K": "Q5_K_S", "IQ2_S": "IQ2_M"}
# llama.cpp takes a file with one of these in its name for a part of another model, unless they are in capitals.
_OF_OTHER_FILES = re.compile(r"imatrix|mmproj|(mtp|dflash|eagle3|dspark)(?=-|$)")


def median_file_type(weights: Mapping[str, int], bits: Mapping[str, float]) -> str:
    """The file type that stands for the median weight's block type, from each type's count of weights and width.

    The commonest type may be that of the embeddings alone.

    >>> median_file_type({"Q8_0": 40, "Q4_K": 35, "Q3_K": 25}, {"Q8_0": 8.5, "Q4_K": 4.5, "Q3_K": 3.4})
    'Q4_K_S'
    """
    names = sorted(weights, key=lambda name: (bits[name], name))
    sums = dict(zip(names, accumulate(weights[name] for name in names), strict=True))
    median = next(name for name in names if 2 * sums[name] >= sum(weights.values()))
    return _PLAINEST_MIX.get(median, median)


def fetchable(stem: str) -> str:
    return _OF_OTHER_FILES.sub(lambda found: found[0].upper(), stem)


def hub_commands(repository: str, names: Sequence[str]) -> list[list[str]]:
    """The commands with which llama-server and Ollama fetch each of a repository's files, by its shortest tag."""
    stems = [name.removesuffix(".gguf") for name in names]
    last, commands = Counter(stem.rpartition("-")[2] for stem in stems), []
    for name, stem in zip(names, stems, strict=True):
        parts = stem.split("-")
        ends = ["-".join(parts[-count:]) for count in range(1, len(parts) + 1)]
        own = (end for end in ends if sum(_has_tag(each, end) for each in names) == 1)
        known = ends[0] in MIX_NAMES and canonical_mix(ends[0]) == ends[0] and last[ends[0]] == 1
        commands.append(["llama-server", "-hf", f"{repository}:{next(own, stem)}"])
        commands.append(["ollama", "run", f"hf.co/{repository}:{ends[0] if known else name}"])
    return commands


def _has_tag(name: str, tag: str) -> bool:
    return bool(re.search(f"{re.escape(tag)}[.-]", name, re.IGNORECASE))
