"""A PEFT adapter's base, and one folder that shows the two as a single model. It imports no torch."""

import json
import re
from pathlib import Path
from typing import Any

from quant.config import ModelConfig, disk
from quant.config.hardware import writable_cache
from quant.config.trial import digest
from quant.errors import InputError
from quant.models import files
from quant.models.checkpoint import read_config, tensor_shapes, text_part
from quant.models.files import ADAPTER_CONFIG, CONFIG, matches, read_json

ADAPTER, BASE = ".adapter", ".base"
"""The links in a combined folder to the folders that it was made from."""
_ENDS = re.compile(
    r"\.(embed_tokens|wte|embed_in|word_embeddings|lm_head|embed_out)(\.token_adapter)?(\.base_layer)?\.weight$"
)
_GENERATION = "generation_config.json"


def base_of(adapter: ModelConfig, folder: Path) -> ModelConfig:
    """The model that an adapter names."""
    settings = read_json(folder / ADAPTER_CONFIG)
    if (task := settings.get("task_type")) not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
        raise InputError(
            f"it is an adapter for {task}; only causal language models and Whisper can be measured"
        )
    if "num_virtual_tokens" in settings:
        raise InputError(f"a {settings.get('peft_type')} adapter cannot be merged into its base's weights")
    if not isinstance(name := settings.get("base_model_name_or_path"), str) or not name.strip():
        raise InputError(f"it names no base; set base_model_name_or_path in its {ADAPTER_CONFIG}")
    path = _located(name, folder) if Path(adapter.path).is_absolute() else None
    if path is None and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise InputError(
            f"its base {name} is not a model's folder here; correct base_model_name_or_path in its {ADAPTER_CONFIG}"
        )
    revision = str(settings["revision"]) if settings.get("revision") and not path else None
    return adapter.model_copy(update={"name": name, "path": str(path or name), "revision": revision})


def _located(name: str, folder: Path) -> Path | None:
    """A relative path starts where the training was started, which is here or somewhere above the adapter."""
    places = (start / Path(name).expanduser() for start in (Path.cwd(), folder, *folder.parents))
    found = {place.resolve() for place in places if (place / CONFIG).is_file()} - {folder.resolve()}
    if len(found) > 1:
        raise InputError(
            f"its base {name} may be {' or '.join(sorted(map(str, found)))}; make base_model_name_or_path in its "
            f"{ADAPTER_CONFIG} absolute"
        )
    return next(iter(found), None)


def vocabulary_rows(shapes: dict[str, list[int]]) -> int | None:
    """The size of the vocabulary, if an adapter with these tensors has embeddings or a head of its own."""
    return next((shape[0] for name, shape in shapes.items() if _ENDS.search(name)), None)


def combined_folder(adapter: Path, base: Path) -> Path:
    """Links to the base's weights and side files, with the adapter's side files in place of the base's."""
    own, links = files.side_files(adapter), files.side_files(base)
    own = {name: path for name, path in own.items() if name not in (CONFIG, ADAPTER_CONFIG)}
    if any(matches(name, files.VOCABULARIES) for name in own):
        links = {name: path for name, path in links.items() if not matches(name, files.TOKENIZER)}
    for name in own.keys() & links.keys():
        if matches(name, [*files.LICENCES, "readme.md"]):  # the terms of both apply
            links[f"{Path(name).stem}-base{Path(name).suffix}"] = links[name]
    links = {name: path for name, path in (links | own).items() if not matches(name, files.TEMPLATES)}
    links.pop(ADAPTER_CONFIG, None)

    texts = {
        "chat_template.jinja"
        if name == "default"
        else f"{files.MORE_TEMPLATES}/{Path(name).name}.jinja": text
        for name, text in (files.chat_templates(adapter) or files.chat_templates(base)).items()
    }
    config = read_config(base)
    if rows := vocabulary_rows(tensor_shapes(adapter)):
        text_part(config)["vocab_size"] = rows
    texts[CONFIG] = json.dumps(config, indent=2)
    if _GENERATION not in own and (generation := _stopping_at_own_end(adapter, base)):
        texts[_GENERATION] = json.dumps(generation, indent=2)
    if files.has_all_weights(base):
        weights = [base / str(files.weights_entry(base)), *files.weight_files(base)]
        links |= {path.relative_to(base).as_posix(): path for path in weights}
    links = {name: path for name, path in links.items() if name not in texts}
    return _folder_of(links | {ADAPTER: adapter, BASE: base}, texts)


def _stopping_at_own_end(adapter: Path, base: Path) -> dict[str, Any] | None:
    """The base's generation settings with the adapter's end-of-text token, if they would not stop at it."""
    end = read_json(adapter / "tokenizer_config.json").get("eos_token")
    end = end.get("content") if isinstance(end, dict) else end
    added = read_json(adapter / "tokenizer.json").get("added_tokens") or []
    own = [token["id"] for token in added if token["content"] == end]
    config = text_part(read_config(base))
    settings = read_json(base / _GENERATION) or {
        key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in config
    }
    ends = settings.get("eos_token_id")
    ends = ends if isinstance(ends, list) else [] if ends is None else [ends]
    if not own or own[0] in ends:
        return None
    return settings | {"eos_token_id": [*own, *ends], "_from_model_config": False}


def _folder_of(links: dict[str, Path], texts: dict[str, str]) -> Path:
    folder = writable_cache("adapters") / digest([{name: str(path) for name, path in links.items()}, texts])
    if not folder.is_dir():
        try:
            with disk.drafted(folder) as draft:
                for name in (*links, *texts):
                    (draft / name).parent.mkdir(parents=True, exist_ok=True)
                    if name in links:
                        (draft / name).symlink_to(links[name].absolute())
                    else:
                        (draft / name).write_text(texts[name], encoding="utf-8")
        except OSError:
            if not folder.is_dir():  # else another worker has made it meanwhile
                raise
    return folder
