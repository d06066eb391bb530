"""Pins a model to its content, and gets its files onto a node. It imports no torch."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from quant.config import Dtype, ModelConfig
from quant.config.hardware import cache_dir
from quant.config.model import ResolvedModel
from quant.config.trial import digest
from quant.errors import InputError, suggest
from quant.models.checkpoint import (
    SMALL_FILES,
    WEIGHT_FILES,
    config_dtype,
    config_parameters,
    config_shape,
    folder_fingerprint,
    has_all_weights,
    only_dtype,
    read_config,
    tensor_summary,
    weight_files,
)

MODEL_PRESETS = {
    "llama3": "meta-llama/Meta-Llama-3-8B",
    "phi": "microsoft/phi-2",
    "tinyllama": "TinyLlama/TinyLlama-1.1B-Chat-v1.0",
    "whisper": "openai/whisper-small",
}
_LIMIT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions")


def resolve_model(model: ModelConfig) -> ResolvedModel:
    """Reads a model's configuration and fingerprints the model, without downloading its weights."""
    path, revision = MODEL_PRESETS.get(model.path, model.path), model.revision
    if local := Path(path).is_absolute():
        folder = Path(path)
        if not folder.is_dir():
            raise InputError(f"model {model.name}: there is no folder {path}")
        config = read_config(folder)
        if not weight_files(folder):
            raise InputError(f"model {model.name}: {path} holds no {' or '.join(WEIGHT_FILES)}")
        fingerprint = folder_fingerprint(folder)
    else:
        folder = _hub_snapshot(path, revision)
        config, fingerprint, revision = read_config(folder), folder.name, folder.name
    _check_kind(model.name, config)
    downloaded = local or has_all_weights(folder)
    parameters, dtype = tensor_summary(folder) if downloaded else _hub_summary(path, folder.name)
    sizes = config.get("text_config") or config
    return ResolvedModel(
        **model.model_dump() | {"path": path, "revision": revision},
        fingerprint=fingerprint,
        kind="speech" if config.get("model_type") == "whisper" else "text",
        max_positions=next((sizes[key] for key in _LIMIT_KEYS if (sizes.get(key) or 0) > 0), None),
        parameters=parameters or config_parameters(config),
        checkpoint_dtype=dtype,
        config_dtype=config_dtype(config),
        shape=config_shape(config),
    )


def _check_kind(name: str, config: dict) -> None:
    if config.get("quantization_config"):
        raise InputError(f"model {name} is quantized already; a sweep needs the original weights")
    architectures = config.get("architectures") or []
    # An encoder loads as a causal model without complaint, sees the next token, and scores far too well.
    masked = any(architecture.endswith("MaskedLM") for architecture in architectures)
    if masked or (config.get("is_encoder_decoder") and config.get("model_type") != "whisper"):
        kind = ", ".join(architectures) or config.get("model_type")
        raise InputError(f"model {name} is a {kind}; only causal language models and Whisper can be measured")


@contextlib.contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise InputError(
            f"{repo} is gated: accept its terms at https://huggingface.co/{repo}, then set HF_TOKEN"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        hint = "" if "/" in repo else f" For a preset, {suggest(repo, MODEL_PRESETS)}"
        raise InputError(
            f"the Hub has no model {repo!r}, or it is private and HF_TOKEN gives no access to it.{hint}"
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{repo} has no such revision") from None
    except errors.RemoteEntryNotFoundError:
        raise InputError(f"the Hub has no transformers model {repo!r}: its config.json is missing") from None
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise InputError(f"{repo} is not in the local cache, and the Hub did not serve it: {cause}") from None


def _hub_snapshot(repo: str, revision: str | None) -> Path:
    """Returns the cache folder of a commit, which is named after it. Offline, that is the last commit seen."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    with _hub_errors(repo):
        return Path(hf_hub_download(repo, "config.json", revision=revision)).parent


def _hub_summary(repo: str, commit: str) -> tuple[int | None, Dtype | None]:
    """Asks the Hub for what `tensor_summary` will return once the weights are downloaded."""
    from huggingface_hub import constants, model_info

    if constants.HF_HUB_OFFLINE:
        raise InputError(f"the weights of {repo} are not in the local cache, and HF_HUB_OFFLINE is set")
    with contextlib.suppress(Exception):  # it only serves an estimate of memory
        if tensors := model_info(repo, revision=commit).safetensors:
            return tensors.total, only_dtype(tensors.parameters)
    return None, None


def hub_cache() -> Path:
    """Returns the folder that this node downloads models into."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def bytes_to_download(model: ResolvedModel) -> int:
    """Estimates how many bytes of the model's weights this node lacks. An unknown type counts as 16 bits."""
    if Path(model.path).is_absolute():
        return 0
    folder = hub_cache() / f"models--{model.path.replace('/', '--')}" / "snapshots" / model.fingerprint
    if has_all_weights(folder):
        return 0
    whole = (model.parameters or 0) * (4 if model.checkpoint_dtype == "float32" else 2)
    return max(0, whole - sum(path.stat().st_size for path in weight_files(folder) if path.exists()))


def fetch_model(model: ResolvedModel, weights: bool = True) -> Path:
    """Returns the model's folder on this node, which holds exactly the content that was planned."""
    if Path(model.path).is_absolute():
        folder = Path(model.path)
        if not folder.is_dir():
            raise InputError(f"model {model.name}: this node cannot see the folder {folder}")
        if folder_fingerprint(folder) != model.fingerprint:
            raise InputError(f"model {model.name}: the files in {folder} are not those that were planned")
        return folder

    lock = cache_dir() / "locks" / f"{digest([model.path, model.revision])}.lock"
    lock.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(lock), _hub_errors(model.path):
        folder = _hub_snapshot(model.path, model.revision)
        _download(model, SMALL_FILES)
        for pattern in WEIGHT_FILES if weights else ():
            _download(model, [pattern])
            if weight_files(folder):
                break
    if weights and not weight_files(folder):
        raise InputError(f"model {model.name}: the weights of {model.path} are neither cached nor on the Hub")
    return folder


def _download(model: ResolvedModel, patterns: list[str]) -> None:
    from huggingface_hub import errors, snapshot_download

    # Offline, a cache filled by transformers lacks files that match but are not needed.
    with contextlib.suppress(errors.LocalEntryNotFoundError):
        snapshot_download(model.path, revision=model.revision, allow_patterns=patterns, ignore_patterns="*/*")
