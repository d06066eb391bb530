"""Pins a checkpoint that was quantized elsewhere to its content, and gets it onto a node. It imports no torch."""

import re
from pathlib import Path

from quant.config.trial import digest
from quant.errors import InputError
from quant.models.checkpoint import file_hash, read_config
from quant.models.files import quantization_of, weight_files

_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def _shard_names(name: str) -> list[str]:
    """The names of all the parts of a GGUF file that `llama-gguf-split` may have split."""
    if not (found := _SHARD.fullmatch(name)):
        return [name]
    return [f"{found[1]}-{n:05}-of-{found[2]}.gguf" for n in range(1, int(found[2]) + 1)]


def is_gguf(files: list[Path]) -> bool:
    """Whether these are the parts of a GGUF file, and not the weights of a compressed-tensors folder."""
    with files[0].open("rb") as file:
        return file.read(4) == b"GGUF"


def checkpoint_files(path: Path) -> list[Path]:
    """Lists the files that hold a local checkpoint's weights. A folder may also hold one GGUF file."""
    if path.is_dir() and not weight_files(path):
        names = sorted({_shard_names(file.name)[0] for file in path.glob("*.gguf")})
        if len(names) != 1:
            holds = f"several GGUF files; name one of {', '.join(names)}" if names else "no weights"
            raise InputError(f"the checkpoint {path} holds {holds}")
        path /= names[0]
    if path.is_dir():
        _check_config(path)
        if (files := weight_files(path))[0].suffix != ".safetensors":
            raise InputError(f"the checkpoint {path} holds no safetensors files")
        return files
    files = [path.with_name(name) for name in _shard_names(path.name)]
    if missing := next((file for file in files if not file.is_file()), None):
        raise InputError(f"there is no checkpoint {missing}")
    if not is_gguf(files):
        raise InputError(f"{path} is not a GGUF file; for a compressed-tensors checkpoint, name its folder")
    return files


def quantization_config(folder: Path) -> dict:
    """The part of config.json that says how a checkpoint is quantized."""
    return quantization_of(read_config(folder))


def _check_config(folder: Path) -> None:
    if (method := quantization_config(folder).get("quant_method")) != "compressed-tensors":
        what = f"is quantized by {method!r:.60}" if method else "has no `quantization_config`"
        raise InputError(f"the checkpoint {folder} {what}; only GGUF and compressed-tensors can be scored")


def checkpoint_fingerprint(path: str) -> str:
    """Hashes a local checkpoint. For one on the Hub it is the commit, and no weights are downloaded."""
    if not Path(path).is_absolute():
        return _hub_commit(path)
    try:
        files = checkpoint_files(Path(path))
        return digest(
            [file_hash(file) for file in files + [Path(path, "config.json")] * (not is_gguf(files))]
        )
    except OSError as error:
        raise InputError(f"cannot read the checkpoint {path}: {error}") from error


def fetch_checkpoint(path: str, fingerprint: str | None) -> Path:
    """Returns the checkpoint's place on this node, which holds exactly the content that was planned."""
    if Path(path).is_absolute():
        if fingerprint not in (None, checkpoint_fingerprint(path)):
            raise InputError(f"the checkpoint {path} is not the one that was planned")
        return Path(path)
    from huggingface_hub import snapshot_download

    repo, file = _hub_parts(path)
    patterns = _shard_names(file) if file else ["config.json", "model*.safetensors*"]
    try:
        return Path(snapshot_download(repo, revision=fingerprint, allow_patterns=patterns), file)
    except (OSError, ValueError) as error:
        raise _not_served(path, error) from error


def _hub_parts(path: str) -> tuple[str, str]:
    """Splits `owner/repository/file.gguf`. The file is empty for a compressed-tensors repository."""
    parts = path.split("/")
    return "/".join(parts[:2]), "/".join(parts[2:])


def _hub_commit(path: str) -> str:
    from huggingface_hub import constants, hf_hub_download, model_info, snapshot_download

    repo, file = _hub_parts(path)
    try:
        if not file:
            folder = Path(hf_hub_download(repo, "config.json")).parent
        elif constants.HF_HUB_OFFLINE:
            return Path(snapshot_download(repo, allow_patterns=[file])).name
        else:
            info = model_info(repo)
            if file not in (names := [sibling.rfilename for sibling in info.siblings or ()]):
                raise FileNotFoundError(f"it holds {', '.join(names[:30])}")
            return str(info.sha)
    except (OSError, ValueError) as error:
        raise _not_served(path, error) from error
    _check_config(folder)
    return folder.name


def _not_served(path: str, error: Exception) -> InputError:
    cause = " ".join(str(error).split())[:400]
    return InputError(
        f"the checkpoint {path} is not a local path, and the Hub did not serve it (a GGUF file there is named "
        f"as owner/repository/file.gguf): {cause}"
    )
