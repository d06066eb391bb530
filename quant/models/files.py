"""Which of a checkpoint's files are its weights, its tokenizer, its chat templates and its licence."""

import json
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from quant.errors import InputError

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
# In the order in which transformers looks for them. It never reads a variant, such as model.fp16.safetensors.
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
RECEIPT = "quantsweep-receipt.json"
QUANTIZATION_KEYS = ("quantization_config", "compression_config")
MORE_TEMPLATES = "additional_chat_templates"

TEMPLATES = ("chat_template.*", f"{MORE_TEMPLATES}/*")
VOCABULARIES = (
    "tokenizer.json",
    "tekken.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.model.v?",
    "*.tiktoken",
)
TOKENIZER = (*VOCABULARIES, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
LICENCES = ("*licen[sc]e*", "copying*", "notice*", "*us*e*policy*", "terms*")
_BESIDE = (*TOKENIZER, *LICENCES, "*.json", "*.jinja", "*.txt", "*.md", "*.py", "*.yaml", "*.yml")
# These hold or describe weights, or the state of the training.
_NOT_BESIDE = (
    *(".*", "*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.index*.json", "params.json"),
    *("quantsweep.json", RECEIPT, "trainer_state.json"),
)
_OF_QUANTIZATION = ("*quant*config.json", "recipe.yaml")


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a file's name fits one of the patterns, in any letter case."""
    return any(fnmatchcase(name.lower(), pattern) for pattern in patterns)


def is_side_file(name: str) -> bool:
    """Whether a file belongs to a model beside its weights. Its name starts at the model's folder."""
    if "/" in name:
        return matches(name, [f"{MORE_TEMPLATES}/*.jinja"])
    return matches(name, _BESIDE) and not matches(name, _NOT_BESIDE)


def side_files(folder: Path) -> dict[str, Path]:
    """The files that a model has beside its weights, by name, without those that say how it was quantized."""
    paths = sorted([*folder.glob("*"), *folder.glob(f"{MORE_TEMPLATES}/*")])
    named = {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}
    stale = _OF_QUANTIZATION if quantization_of(read_json(folder / CONFIG)) else ()
    return {name: path for name, path in named.items() if is_side_file(name) and not matches(name, stale)}


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object. A file that is missing counts as an empty one."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return content


def text_part(config: dict) -> dict:
    """The part of a configuration that describes the language model."""
    return part if isinstance(part := config.get("text_config"), dict) and part else config


def quantization_of(config: dict) -> dict:
    """The part of a configuration that says how its checkpoint is quantized, which is empty if it is not."""
    found = (part.get(key) for part in (config, text_part(config)) for key in QUANTIZATION_KEYS)
    return next((each for each in found if each and isinstance(each, dict)), {})


def weights_entry(folder: Path, names: Collection[str] | None = None) -> str | None:
    """The file or index that the weights are read from, among the folder's files or else among `names`."""
    named = read_json(folder / CONFIG).get("transformers_weights")
    order = [named] if isinstance(named, str) else [*WEIGHTS, *ADAPTER_WEIGHTS]
    return next((n for n in order if ((folder / n).is_file() if names is None else n in names)), None)


def shards(entry: Path) -> list[Path]:
    """The files that an index names, or else the file itself."""
    if entry.suffix != ".json":
        return [entry]
    places = read_json(entry).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise InputError(f"{entry} names no weights")
    return [entry.parent / name for name in sorted(set(map(str, places.values())))]


def weight_files(folder: Path) -> list[Path]:
    """Lists the files that the weights are taken from. In an unfinished download, some do not exist yet."""
    entry = weights_entry(folder)
    return shards(folder / entry) if entry else []


def has_all_weights(folder: Path) -> bool:
    """Tells whether the folder has weights, with every shard that their index names."""
    files = weight_files(folder)
    return bool(files) and all(map(Path.is_file, files))


def is_adapter(folder: Path) -> bool:
    """Whether a folder holds a PEFT adapter, and no whole model."""
    return (folder / ADAPTER_CONFIG).is_file() and weights_entry(folder) in (None, *ADAPTER_WEIGHTS)


def chat_templates(folder: Path) -> dict[str, str]:
    """A model's chat templates by name. Files of their own come first, then the tokenizer's, then the processor's."""
    files = {path.stem: path for path in sorted(folder.glob(f"{MORE_TEMPLATES}/*.jinja"))}
    if (main := folder / "chat_template.jinja").is_file():
        files["default"] = main
    try:
        if files:
            return {name: path.read_text(encoding="utf-8") for name, path in files.items()}
        for name in ("tokenizer_config.json", "chat_template.json", "processor_config.json"):
            if found := read_json(folder / name).get("chat_template"):
                if isinstance(found, list):
                    return {each["name"]: each["template"] for each in found}
                return dict(found) if isinstance(found, dict) else {"default": found}
    except (OSError, UnicodeError, KeyError, TypeError) as error:
        raise InputError(f"cannot read the chat templates in {folder}: {error}") from error
    return {}
