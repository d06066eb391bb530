"""llama.cpp's own quantizer: the size, KL and time of its files.

`llama-imatrix` reads 16 windows of 512 calibration tokens, and `llama-quantize` makes each type. Each file is
read back into the float32 model and scored on the first 4,096 tokens of the test text. The programs are found
in the folder that QUANTSWEEP_LLAMA_CPP names, or else on PATH.
"""

import argparse
import functools
import hashlib
import json
import math
import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch
import transformers
from huggingface_hub import snapshot_download
from torch import Tensor

from benchmarks import real
from quant.config import CalibrationConfig, DatasetConfig
from quant.config.hardware import cache_dir
from quant.data import load_calibration, load_data
from quant.data.corpus import TextData, evenly_spaced
from quant.targets.gguf.description import describe
from quant.targets.gguf.listing import value_of
from quant.targets.gguf.writer import write_gguf

WINDOW = 512
CALIBRATION_WINDOWS = 16
SCORED_TOKENS = 4096


class Made(NamedTuple):
    """A file in the cache, and the CPU time that it took when it was made."""

    path: Path
    seconds: float


class Score(NamedTuple):
    kl: float
    perplexity: float


class PeerResult(NamedTuple):
    """One of llama.cpp's files, measured."""

    path: Path
    size_mb: float
    kl: float
    perplexity: float
    imatrix_s: float
    quantize_s: float


def run_program(name: str, *arguments: object) -> str:
    """Runs one of llama.cpp's programs, and returns its standard output."""
    program = shutil.which(name, path=os.environ.get("QUANTSWEEP_LLAMA_CPP") or None)
    if program is None:
        raise SystemExit(
            f"{name} was not found; install llama.cpp, and name its folder in QUANTSWEEP_LLAMA_CPP"
        )
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{name} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def model_folder(model: str) -> Path:
    """The folder of a local model, or of one from the Hub."""
    if Path(model).is_dir():
        return Path(model).resolve()
    patterns = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "model*.safetensors"]
    return Path(snapshot_download(model, allow_patterns=patterns))


def load_float32(model: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(model_folder(model), dtype=torch.float32).eval()


def load_as_stored(model: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(model_folder(model), dtype="auto").eval()


@functools.lru_cache(maxsize=1)
def original_model(model: str) -> Any:
    """One copy for all comparisons, so that its predictions are worked out once. It must not be changed."""
    return load_float32(model)


def texts(options: argparse.Namespace) -> tuple[str, str]:
    """The test text and the calibration text that the options of `real.parser` name."""
    located = str(Path(options.data).resolve()) if Path(options.data).exists() else options.data
    dataset = DatasetConfig(name="data", path=located)
    test = load_data(dataset)
    calibration = load_calibration(dataset, CalibrationConfig(path=real.calibration_path(options)), test)
    assert isinstance(test, TextData) and isinstance(calibration, TextData)
    return test.text, calibration.text


def calibration_windows(model: str, text: str) -> Tensor:
    """Windows that are evenly spaced over the text."""
    windows = _windows(model, text)
    return windows[evenly_spaced(len(windows), CALIBRATION_WINDOWS)]


def scored_windows(model: str, text: str) -> Tensor:
    """The first windows of the text."""
    return _windows(model, text)[: SCORED_TOKENS // WINDOW]


def _windows(model: str, text: str) -> Tensor:
    ids = transformers.AutoTokenizer.from_pretrained(model_folder(model))(text, verbose=False)["input_ids"]
    return torch.tensor(ids[: len(ids) // WINDOW * WINDOW]).view(-1, WINDOW)


def short_digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]


def once(path: Path, make: Callable[[Path], object]) -> Made:
    """Makes a file unless the cache has it. Its time is written last, and marks it as complete."""
    timing = path.with_name(f"{path.name}.seconds")
    if not (path.exists() and timing.exists()):
        path.parent.mkdir(parents=True, exist_ok=True)
        timing.unlink(missing_ok=True)
        started = sum(os.times()[:4])
        make(path)
        timing.write_text(str(sum(os.times()[:4]) - started))
    return Made(path, float(timing.read_text()))


def float16_gguf(model: str, cache: Path) -> Path:
    """The unquantized file that llama.cpp's programs start from."""
    folder = model_folder(model)

    def make(path: Path) -> None:
        loaded = load_as_stored(model)
        description = describe(loaded, folder, "F16")
        write_gguf(path, description, {}, "F16", lambda tensor: value_of(loaded, tensor.parameter))

    weights = [(str(path), path.stat().st_mtime_ns) for path in sorted(folder.glob("*.safetensors"))]
    return once(cache / f"{Path(model).name}-{short_digest(weights)}" / "F16.gguf", make).path


def importance_matrix(model: str, windows: Tensor, cache: Path) -> Made:
    """Runs `llama-imatrix` on the windows.

    It takes text and not tokens, so a few tokens can change where two windows meet. `changed_tokens` counts them.
    """
    source = float16_gguf(model, cache)
    text = _calibration_file(model, windows, cache)
    count, length = windows.shape
    options = ["-c", length, "-b", length, "--chunks", count, "-t", torch.get_num_threads()]
    options += ["--no-ppl", "--no-escape", "--parse-special"]
    return once(
        text.with_name("imatrix.gguf"),
        lambda path: run_program("llama-imatrix", "-m", source, "-f", text, "-o", path, *options),
    )


def _calibration_file(model: str, windows: Tensor, cache: Path) -> Path:
    def make(path: Path) -> None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder(model))
        ids = windows.flatten().tolist()
        if ids[:1] == tokenizer("")["input_ids"][:1]:  # llama.cpp adds this BOS token itself
            ids = ids[1:]
        # The first window comes again, so that the last one is whole even if tokens merge where two meet.
        text = tokenizer.decode(ids + windows[0].tolist(), clean_up_tokenization_spaces=False)
        path.write_bytes(text.encode())

    folder = float16_gguf(model, cache).parent / short_digest(windows.tolist())
    return once(folder / "calibration.txt", make).path


def changed_tokens(model: str, windows: Tensor, cache: Path) -> int:
    """How many of the windows' tokens `llama-imatrix` does not see."""
    source, text = float16_gguf(model, cache), _calibration_file(model, windows, cache)
    seen = json.loads(run_program("llama-tokenize", "-m", source, "-f", text, "--ids", "--no-escape"))
    return (Counter(windows.flatten().tolist()) - Counter(seen[: windows.numel()])).total()


def quantized_gguf(model: str, type_name: str, windows: Tensor, cache: Path) -> Made:
    """Runs `llama-quantize` with the importance matrix of the windows."""
    source, matrix = float16_gguf(model, cache), importance_matrix(model, windows, cache).path
    threads = torch.get_num_threads()
    return once(
        matrix.with_name(f"{type_name}.gguf"),
        lambda path: run_program("llama-quantize", "--imatrix", matrix, source, path, type_name, threads),
    )


def read_back(gguf_path: Path, model_name: str) -> Any:
    """The float32 model with every weight taken from the file. It shares no code with the export."""
    model = load_float32(model_name)
    config = model.config
    reader = gguf.GGUFReader(gguf_path)
    architecture = reader.fields["general.architecture"].contents()
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    unread = {tensor.name: tensor for tensor in reader.tensors if not tensor.name.startswith("rope_")}
    for name, parameter in model.named_parameters():
        stem, _, suffix = name.rpartition(".")
        stored = unread.pop(f"{names.get_name(stem)}.{suffix}")
        value = torch.tensor(gguf.quants.dequantize(stored.data, stored.tensor_type))
        if architecture == "llama" and stem.endswith(("q_proj", "k_proj")):
            # The file alternates between the two halves of each head.
            heads = value.split(config.head_dim)
            value = torch.cat([half for head in heads for half in (head[0::2], head[1::2])])
        if architecture == "gpt2" and suffix == "weight" and stem.endswith(("c_attn", "c_proj", "c_fc")):
            value = value.T
        if value.shape != parameter.shape:
            raise ValueError(f"{stored.name} has the shape {value.shape}, but {name} has {parameter.shape}")
        parameter.data = value.contiguous()
    if unread:
        raise ValueError(f"{model_name} has no parameter for {', '.join(unread)}")
    return model


@torch.inference_mode()
def _log_probabilities(model: Any, window: Tensor) -> Tensor:
    return model(window[None]).logits[0, :-1].log_softmax(-1)


@functools.lru_cache(maxsize=24)
def _expected(original: Any, window: tuple[int, ...]) -> Tensor:
    return _log_probabilities(original, torch.tensor(window))


def score(original: Any, quantized: Any, windows: Tensor) -> Score:
    """The KL from the original and the perplexity, over every token of each window but the first."""
    kl = loss = 0.0
    for window in windows:
        expected, found = _expected(original, tuple(window.tolist())), _log_probabilities(quantized, window)
        kl += (expected.exp() * (expected - found)).sum(-1).double().sum().item()
        loss -= found.gather(1, window[1:, None]).double().sum().item()
    count = windows[:, 1:].numel()
    return Score(kl / count, math.exp(loss / count))


def score_file(gguf_path: Path, model: str, windows: Tensor) -> Score:
    """Scores a file, ours or llama.cpp's, against the model that it was made from."""
    return score(original_model(model), read_back(gguf_path, model), windows)


def measure_peer(model: str, type_name: str, calibration: Tensor, scored: Tensor, cache: Path) -> PeerResult:
    """Makes and scores one of llama.cpp's files, or finds both in the cache."""
    matrix = importance_matrix(model, calibration, cache)
    file = quantized_gguf(model, type_name, calibration, cache)
    scores = once(
        file.path.with_name(f"{type_name}-{short_digest(scored.tolist())}.json"),
        lambda path: path.write_text(json.dumps(score_file(file.path, model, scored))),
    )
    kl, perplexity = json.loads(scores.path.read_text())
    return PeerResult(file.path, file.path.stat().st_size / 1e6, kl, perplexity, matrix.seconds, file.seconds)


def main() -> None:
    parser = real.parser(__doc__, [real.SMOL, "distilbert/distilgpt2"])
    parser.add_argument("--type", nargs="+", default=["IQ4_NL", "Q4_K_M"])
    parser.add_argument("--cache", type=Path, default=cache_dir() / "llama-cpp")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    test, calibration_text = texts(options)
    for model in options.model:
        calibration, scored = calibration_windows(model, calibration_text), scored_windows(model, test)
        changed = changed_tokens(model, calibration, options.cache)
        print(f"{model}: llama.cpp sees all but {changed} of the {calibration.numel()} calibration tokens")
        for type_name in options.type:
            found = measure_peer(model, type_name, calibration, scored, options.cache)
            print(
                f"  {type_name:8}{found.size_mb:7.2f} MB  KL {found.kl:.4f}  perplexity {found.perplexity:.3f}  "
                f"imatrix {found.imatrix_s:.0f} s  quantize {found.quantize_s:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
