"""Tiny models that llama.cpp can run, and its programs. A test that needs a missing program is skipped."""

import functools
import json
import math
import os
import random
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.tiny import WORDS

# Each architecture, with the kind of tokenizer that its published models have.
ARCHITECTURES = {
    "llama": "llama-bpe",
    "mistral": "sentencepiece",
    "qwen2": "qwen2",
    "qwen3": "qwen2",
    "phi": "gpt-2",
    "phi3": "phi3",
    "gpt2": "gpt-2",
}
SAMPLES = [
    "In 1984 there were 1234567 of them,  12 at $3.50 and   007 more; ½ of x² is ٣٤.",
    "I'm sure they've said it's Tom's, but WE'LL see, and you'd say he'S o'clock.",
    "two  spaces,   three,\ta tab \n a line\n\n\nand\r\nanother  \n\n    indented:\n\t\tend   ",
    "日本語のテキストと中文，한국어 문장。Привет, мир! café naïve ß हिन्दी",
    "Emoji 🙂🙂 👩‍👩‍👧 🇫🇷 and signs ≤ → … “quoted” (a+b)*c == d_e //\n#!/bin/sh \\n",
]
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def sample_text(seed=0, words=2500):
    """Made-up words, with numbers and punctuation."""
    rng = random.Random(seed)
    drawn = rng.choices([*WORDS, "12", "1984", "it's"], k=words)
    return "".join(word + rng.choice([" "] * 8 + [", ", ".\n"]) for word in drawn).strip()


@functools.cache
def _trained(kind):
    """A tokenizer.json. Its training text has the samples, so that a wrong split changes their tokens."""
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, trainers
    from tokenizers import pre_tokenizers as split

    tokenizer = Tokenizer(models.BPE(ignore_merges=kind == "llama-bpe"))
    corpus = [*sample_text().split("\n"), *SAMPLES[:3] * 30, SAMPLES[3][:20]]
    if kind in ("sentencepiece", "metaspace", "phi3"):
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        settings = dict(vocab_size=700, special_tokens=reserved, max_token_length=6, show_progress=False)
        tokenizer.train_from_iterator(corpus, trainers.BpeTrainer(**settings))
        spec = json.loads(tokenizer.to_str())
        spec["added_tokens"] = spec["added_tokens"][:3]
        spec["model"] |= {"byte_fallback": True, "unk_token": "<unk>", "fuse_unk": True}
        return json.dumps(spec)
    pattern = _LLAMA3.replace("{1,3}", "") if kind == "qwen2" else _LLAMA3
    own_pattern = kind in ("gpt-2", "smollm")
    first = [split.Digits(individual_digits=True)] if kind == "smollm" else []
    first += [] if own_pattern else [split.Split(Regex(pattern), "isolated")]
    # Trained without splitting, it has merges that only the right pre-tokenizer keeps from being used.
    tokenizer.pre_tokenizer = split.ByteLevel(add_prefix_space=False, use_regex=False)
    settings = dict(vocab_size=700, initial_alphabet=split.ByteLevel.alphabet(), max_token_length=6)
    tokenizer.train_from_iterator(corpus, trainers.BpeTrainer(**settings, show_progress=False))
    last = split.ByteLevel(add_prefix_space=False, use_regex=own_pattern)
    tokenizer.pre_tokenizer = split.Sequence([*first, last])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer.to_str()


def tiny_tokenizer(kind):
    """A tokenizer of about 700 tokens, with two special tokens for chats and one ordinary added token.

    `kind` is gpt-2, smollm, qwen2, dbrx or llama-bpe for byte-level BPE. For SentencePiece's BPE it is
    sentencepiece, metaspace (as transformers builds it for Llama 2) or phi3 (whose tokens strip whitespace).
    """
    import transformers
    from tokenizers import AddedToken, Tokenizer, decoders, normalizers, pre_tokenizers, processors

    backend = Tokenizer.from_str(_trained(kind))
    pieces = backend.model.byte_fallback
    if kind == "metaspace":
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if kind == "qwen2":
        backend.normalizer = normalizers.NFC()
    if pieces:
        backend.decoder = decoders.Sequence(
            [
                decoders.Replace("▁", " "),
                decoders.ByteFallback(),
                decoders.Fuse(),
                decoders.Strip(" ", left=1),
            ]
        )
    added = functools.partial(AddedToken, normalized=False, rstrip=kind == "phi3")
    backend.add_special_tokens([AddedToken("<|endoftext|>", normalized=False), "<s>"])
    backend.add_special_tokens([added(name) for name in ("</s>", "<|im_start|>", "<|im_end|>")])
    backend.add_tokens([added("<think>")])
    if pieces or kind == "llama-bpe":
        start = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=start)
    special = dict(bos_token="<s>", eos_token="<|endoftext|>", unk_token="<unk>" if pieces else None)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def tiny_gguf_model(folder, architecture="llama", tokenizer=None, seed=0, dtype="float32", **config):
    """Writes a random model with a tokenizer of the given kind, and returns its folder.

    `config` overrides its configuration, under the names that Llama's has. Its attention and logits are sharp,
    and no norm or bias is left at its initial value, so that any misplaced tensor changes its perplexity.
    """
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    made = tiny_tokenizer(tokenizer or ARCHITECTURES[architecture])
    settings = dict(hidden_size=64, num_hidden_layers=2, num_attention_heads=4, max_position_embeddings=1024)
    settings |= dict(vocab_size=736, intermediate_size=128, pad_token_id=None)
    settings |= dict(bos_token_id=made.bos_token_id, eos_token_id=made.eos_token_id)
    settings |= {} if architecture == "gpt2" else dict(num_key_value_heads=2)
    settings |= dict(head_dim=32) if architecture == "qwen3" else {}
    settings |= config
    if architecture == "gpt2":
        settings["n_inner"] = settings.pop("intermediate_size")
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(architecture, **settings)
    )
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 1:
            parameter.data = 0.2 * noise + name.endswith("weight")
        else:
            inputs = parameter.shape[0 if ".c_" in name else 1]
            parameter.data = (
                noise * (2.0 if "embed" in name or "lm_head" in name else 1.4) / math.sqrt(inputs)
            )
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    made.save_pretrained(folder)
    return Path(folder)


def load_model(folder):
    """The model in float32."""
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def export_unquantized(folder, path, model=None, description=None):
    """Writes the folder's model, or the given one, as a float32 file."""
    from quant.targets.gguf.description import describe
    from quant.targets.gguf.listing import value_of
    from quant.targets.gguf.writer import write_gguf

    model = model or load_model(folder)
    description = description or describe(model, folder, "F32")
    write_gguf(path, description, {}, "F32", lambda tensor: value_of(model, tensor.parameter))
    return path


def run(program, *arguments):
    """Runs one of llama.cpp's programs, which must succeed."""
    found = shutil.which(program, path=os.environ.get("QUANTSWEEP_LLAMA_CPP") or None)
    if found is None:
        pytest.skip(f"{program} is not in the folder that QUANTSWEEP_LLAMA_CPP names, or else on PATH")
    done = subprocess.run(
        [found, *map(str, arguments)],
        capture_output=True,
        text=True,
        errors="replace",
        timeout=300,
        env={**os.environ, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"},
    )
    assert done.returncode == 0, f"{program} failed:\n{done.stderr[-3000:]}"
    return done


def run_on_text(program, path, text, *arguments):
    """Runs a program on a GGUF file and a text."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "text.txt"
        file.write_bytes(text.encode())
        return run(program, "-m", path, "-f", file, "--no-escape", *arguments)


def llama_cpp_tokens(path, text):
    """llama.cpp's tokens for a text, in which special tokens may be spelled out."""
    return json.loads(run_on_text("llama-tokenize", path, text, "--ids").stdout)


class Perplexities(NamedTuple):
    llama_cpp: float
    transformers: float

    @property
    def gap(self):
        """How far llama.cpp's is from that of transformers, as a share of it."""
        return abs(self.llama_cpp / self.transformers - 1)


def _llama_cpp_perplexity(path, text, window, windows):
    """The program can exit before its logger has printed the last lines.

    So it is given spare windows, and this reads the running figure after the last window that counts.
    """
    options = ["-c", window, "-b", window, "--chunks", windows + 3, "-t", 1, "--no-warmup", "--fit", "off"]
    for _ in range(10):
        done = run_on_text("llama-perplexity", path, text, *options)
        if found := re.search(rf"\[{windows}\]([^,]+),", done.stdout):
            return float(found[1])
    raise AssertionError(f"llama-perplexity did not score {windows} windows:\n{done.stderr[-3000:]}")


def perplexities(path, folder, model=None, text=None, window=128, windows=8):
    """llama.cpp's perplexity of a file, beside that of a plain loop over `model` on the same positions.

    The model defaults to the folder's. `llama-perplexity` scores the second half of each window, and starts
    each with the BOS token if the tokenizer adds one.
    """
    import torch
    import transformers

    text = text or sample_text(seed=1)
    theirs = _llama_cpp_perplexity(path, text, window, windows)

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"][: windows * window]).view(windows, window)
    if start := tokenizer("")["input_ids"]:
        ids[:, 0] = start[0]
    model, half = model or load_model(folder), window // 2
    with torch.no_grad():
        losses = [
            torch.nn.functional.cross_entropy(model(row[None]).logits[0, half:-1].float(), row[half + 1 :])
            for row in ids
        ]
    return Perplexities(theirs, math.exp(torch.stack(losses).mean().item()))


def llama_cpp_kl(path, model, window=128, windows=4):
    """The KL from a model's predictions to llama.cpp's for a file, on the tokens that llama.cpp reads.

    llama.cpp saves log-probabilities in 16 bits, down to 16 below the largest.
    """
    import numpy as np
    import torch

    with tempfile.TemporaryDirectory() as scratch:
        saved = Path(scratch, "logits")
        options = ["-c", window, "-b", window, "--chunks", windows, "-t", 1, "--no-warmup", "--fit", "off"]
        options += ["--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"]
        run_on_text("llama-perplexity", path, sample_text(1, 600), "--save-all-logits", saved, *options)
        content = saved.read_bytes()
    _, vocabulary, _, *tokens = np.frombuffer(content, "i4", 3 + windows * window, offset=8).tolist()
    position = np.dtype([("step", "f4"), ("least", "f4"), ("codes", "u2", vocabulary + vocabulary % 2)])
    found = np.frombuffer(content, position, offset=20 + 4 * len(tokens))
    theirs = torch.tensor(found["least"][:, None] + found["step"][:, None] * found["codes"][:, :vocabulary])
    with torch.no_grad():
        logits = model(input_ids=torch.tensor(tokens).view(windows, window), use_cache=False).logits
    ours = logits[:, window // 2 : -1, :vocabulary].flatten(0, 1).double()
    ours = ours.maximum(ours.amax(dim=1, keepdim=True) - 16).log_softmax(-1)
    return (ours.exp() * (ours - theirs.double().log_softmax(-1))).sum(dim=1).mean().item()
