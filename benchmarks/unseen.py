"""Four public texts that no model wrote, and that no choice in this project was made on.

They are fetched with `apt-get download` and `pip download`, and kept in the cache.

  wikitext  the test split of WikiText-2 (Merity et al., CC BY-SA 3.0)
  code      the example programs of zlib (Mark Adler, zlib licence), from Debian's zlib1g-dev
  chats     the English conversations of chatterbot-corpus 1.2.0 (Gunther Cox and others, BSD), in the model's template
  german    the German Debian Reference (Osamu Aoki and its translators, GPL), from debian-reference-de
"""

import gzip
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import Any

import yaml

from quant.data.corpus import evenly_spaced

WINDOW = 512
_C_FILES = ("enough.c", "gun.c", "gzappend.c", "gzlog.c", "zran.c")


def _debian(package: str, cache: Path) -> Path:
    if not (folder := cache / package).exists():
        subprocess.run(["apt-get", "download", package], cwd=cache, check=True, capture_output=True)
        subprocess.run(["dpkg-deb", "-x", next(cache.glob(f"{package}_*.deb")), folder], check=True)
    return folder


def _chats(tokenizer: Any, cache: Path) -> str:
    if not any(cache.glob("chatterbot_corpus*.whl")):
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "chatterbot-corpus==1.2.0"]
        subprocess.run(command, cwd=cache, check=True, capture_output=True)
    rendered = []
    with zipfile.ZipFile(next(cache.glob("chatterbot_corpus*.whl"))) as wheel:
        for name in sorted(name for name in wheel.namelist() if "/english/" in name):
            found = yaml.load(wheel.read(name), yaml.BaseLoader)["conversations"]
            # A topic's exchanges make one long chat. A first line that comes again is left out.
            exchanges = {lines[0]: lines for lines in found if isinstance(lines, list)}.values()
            lines = [line for each in exchanges for line in each[: len(each) // 2 * 2]]
            turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(lines)]
            if tokenizer.chat_template:
                rendered.append(tokenizer.apply_chat_template(turns, tokenize=False))
            else:
                rendered.append("".join(f"{turn['role'].title()}: {turn['content']}\n" for turn in turns))
    return "".join(rendered)


def unseen_windows(tokenizer: Any, wikitext: str, count: int, cache: Path) -> dict[str, list[list[int]]]:
    """For each text, `count` windows that are evenly spaced over it, without its first and its last."""
    cache.mkdir(parents=True, exist_ok=True)
    examples = _debian("zlib1g-dev", cache) / "usr/share/doc/zlib1g-dev/examples"
    manual = _debian("debian-reference-de", cache) / "usr/share/debian-reference/debian-reference.de.txt.gz"
    # Tables are left out of the manual, since they are mostly rules and spaces.
    paragraphs = gzip.decompress(manual.read_bytes()).decode().split("\n\n")
    prose = [" ".join(each.split()) for each in paragraphs if "|" not in each and len(each.split()) >= 20]
    texts = {
        "wikitext": wikitext,
        "code": "\n".join((examples / name).read_text() for name in _C_FILES),
        "chats": _chats(tokenizer, cache),
        "german": "\n\n".join(prose),
    }
    found = {}
    for name, text in texts.items():
        ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        places = evenly_spaced(len(ids) // WINDOW, count + 2)[1:-1]
        found[name] = [ids[place * WINDOW : (place + 1) * WINDOW] for place in places]
    return found
