"""Pins a model to its content, and gets its files onto a node. It imports no torch."""

import contextlib
from pathlib import Path

from quant.config import Dtype, ModelConfig
from quant.config.model import ResolvedModel
from quant.config.trial import digest
from quant.errors import InputError, suggest
from quant.models.adapter import base_of, combined_folder
from quant.models.checkpoint import (
    config_dtype,
    config_parameters,
    config_shape,
    folder_fingerprint,
    only_dtype,
    read_config,
    restored_dtype,
    template_fingerprint,
    tensor_summary,
)
from quant.models.files import (
    ADAPTER_WEIGHTS,
    WEIGHTS,
    has_all_weights,
    is_adapter,
    quantization_of,
    weight_files,
    weights_entry,
)
from quant.models.hub import UnknownModelError, fetch_snapshot, is_offline, snapshot_folder
from quant.models.hub import hub_cache as hub_cache
from quant.models.tensors import check_form

MODEL_PRESETS = {
    "llama3": "meta-llama/Meta-Llama-3-8B",
    "phi": "microsoft/phi-2",
    "tinyllama": "TinyLlama/TinyLlama-1.1B-Chat-v1.0",
    "whisper": "openai/whisper-small",
}
_LIMIT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions")


class ChangedError(InputError):
    """A folder no longer holds the model that was resolved from it."""


def resolve_model(model: ModelConfig) -> ResolvedModel:
    """Reads a model's configuration and fingerprints the model, without downloading its weights."""
    model, folder = _pinned(model.model_copy(update={"path": MODEL_PRESETS.get(model.path, model.path)}))
    return _resolve_adapter(model, folder) if is_adapter(folder) else _resolve_checkpoint(model, folder)


def _is_local(model: ModelConfig) -> bool:
    return Path(model.path).is_absolute()


def _pinned(model: ModelConfig) -> tuple[ModelConfig, Path]:
    """The model with its commit for a revision, and its folder."""
    if not _is_local(model):
        folder = _hub_snapshot(model.path, model.revision)
        return model.model_copy(update={"revision": folder.name}), folder
    if not Path(model.path).is_dir():
        raise InputError(f"model {model.name}: there is no folder {model.path}")
    return model, Path(model.path)


def _content(model: ModelConfig, folder: Path) -> str:
    return folder_fingerprint(folder) if _is_local(model) else folder.name


def _resolve_adapter(model: ModelConfig, folder: Path) -> ResolvedModel:
    try:
        if not _is_local(model):  # its shapes tell the size of the vocabulary
            fetch_snapshot(model.path, model.revision, weights=True)
        if not has_all_weights(folder):
            raise InputError(f"{folder} holds no {' or '.join(ADAPTER_WEIGHTS)}")
        named, base_folder = _pinned(base_of(model, folder))
        base = _resolve_checkpoint(named, base_folder)
        template = template_fingerprint(combined_folder(folder, base_folder))
    except InputError as error:
        raise InputError(f"adapter {model.name}: {error}") from error
    fingerprint = digest([_content(model, folder), base.fingerprint])
    own = {"fingerprint": fingerprint, "chat_template": template, "base": base}
    return base.model_copy(update=model.model_dump() | own)


def _resolve_checkpoint(model: ModelConfig, folder: Path) -> ResolvedModel:
    config = read_config(folder)
    if _is_local(model) and weights_entry(folder) in (None, *ADAPTER_WEIGHTS):
        raise InputError(f"model {model.name}: {folder} holds none of {', '.join(WEIGHTS)}")
    _check_kind(model.name, config)
    # Model Optimizer describes its checkpoints in a file of its own.
    if (scheme := quantization_of(config)) or (folder / "hf_quant_config.json").exists():
        check_form(model.name, scheme or {"quant_method": "modelopt"})
    downloaded = _is_local(model) or has_all_weights(folder)
    parameters, dtype = tensor_summary(folder) if downloaded else _hub_summary(model.path, folder.name)
    if scheme and not downloaded:  # the Hub may count packed codes
        parameters, dtype = max(parameters or 0, config_parameters(config) or 0), restored_dtype(config)
    sizes = config.get("text_config") or config
    return ResolvedModel(
        **model.model_dump(),
        fingerprint=_content(model, folder),
        kind="speech" if config.get("model_type") == "whisper" else "text",
        max_positions=next((sizes[key] for key in _LIMIT_KEYS if (sizes.get(key) or 0) > 0), None),
        parameters=parameters or config_parameters(config),
        checkpoint_dtype=dtype,
        config_dtype=config_dtype(config),
        shape=config_shape(config),
        chat_template=template_fingerprint(folder),
    )


def _check_kind(name: str, config: dict) -> None:
    architectures = config.get("architectures") or []
    # An encoder loads as a causal model without complaint, sees the next token, and scores far too well.
    masked = any(architecture.endswith("MaskedLM") for architecture in architectures)
    if masked or (config.get("is_encoder_decoder") and config.get("model_type") != "whisper"):
        kind = ", ".join(architectures) or config.get("model_type")
        raise InputError(f"model {name} is a {kind}; only causal language models and Whisper can be measured")


def _hub_snapshot(repo: str, revision: str | None) -> Path:
    try:
        return fetch_snapshot(repo, revision)
    except UnknownModelError as error:
        if "/" in repo:
            raise
        raise InputError(f"{error} For a preset, {suggest(repo, MODEL_PRESETS)}") from None


def _hub_summary(repo: str, commit: str) -> tuple[int | None, Dtype | None]:
    """Asks the Hub for what `tensor_summary` will return once the weights are downloaded."""
    from huggingface_hub import model_info

    if is_offline():
        raise InputError(f"the weights of {repo} are not in the local cache, and HF_HUB_OFFLINE is set")
    with contextlib.suppress(Exception):  # it only serves an estimate of memory
        if tensors := model_info(repo, revision=commit).safetensors:
            return tensors.total, only_dtype(tensors.parameters)
    return None, None


def bytes_to_download(model: ResolvedModel) -> int:
    """Estimates how many bytes of the model's weights this node lacks. An unknown type counts as 16 bits."""
    model = model.base or model
    if _is_local(model):
        return 0
    folder = snapshot_folder(model.path, model.fingerprint)
    if has_all_weights(folder):
        return 0
    whole = (model.parameters or 0) * (4 if model.checkpoint_dtype == "float32" else 2)
    begun = weight_files(folder) or folder.glob("model-*-of-*.safetensors")
    return max(0, whole - sum(path.stat().st_size for path in begun if path.exists()))


def fetch_model(model: ResolvedModel, weights: bool = True) -> Path:
    """Returns the model's folder on this node, which holds exactly the content that was planned.

    For an adapter, it is a folder of links to the base's weights and to the side files of both.
    """
    if _is_local(model):
        folder = Path(model.path)
        if not folder.is_dir():
            raise InputError(f"model {model.name}: this node cannot see the folder {folder}")
    else:
        folder = fetch_snapshot(model.path, model.revision, weights or model.base is not None)
        if weights and not has_all_weights(folder):
            raise InputError(
                f"model {model.name}: the weights of {model.path} are neither cached nor on the Hub"
            )
    content = _content(model, folder)
    if (digest([content, model.base.fingerprint]) if model.base else content) != model.fingerprint:
        raise ChangedError(f"model {model.name}: the files in {folder} are not those that were planned")
    if model.base:
        folder = combined_folder(
            folder, fetch_model(model.base.model_copy(update={"chat_template": None}), weights)
        )
    if model.chat_template and template_fingerprint(folder) != model.chat_template:
        raise InputError(f"model {model.name}: its chat template is not the one that was planned")
    return folder
