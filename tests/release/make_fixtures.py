"""Writes fixtures/ with the code of release 4ffb8d7. The specs in fixtures/sweep/ are its input.

    git worktree add ../release 4ffb8d7
    PYTHONPATH=../release OMP_NUM_THREADS=1 python tests/release/make_fixtures.py

The release runs in a fixed folder under a made-up host and device name, so its files are kept exactly as it wrote them.
"""

import contextlib
import json
import platform
import random
import shutil
import socket
from pathlib import Path

import quant.hardware  # later versions have no such module, so only the release can run this
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

FIXTURES = Path(__file__).parent / "fixtures"
FOLDER = Path("/tmp/quantsweep-fixture")
DEVICE_NAME = "Fixture CPU"
WORDS = [a + b for a in "bdgkmnpst" for b in "aeiou"]

TOKENS = dict(vocab_size=48, bos_token_id=1, eos_token_id=2, pad_token_id=0)
DECODER = dict(TOKENS, hidden_size=32, intermediate_size=32, num_hidden_layers=1, initializer_range=0.1)
DECODER |= dict(num_attention_heads=2, num_key_value_heads=1, head_dim=16, tie_word_embeddings=True)
EXPERTS = dict(DECODER, num_local_experts=2, num_experts_per_tok=2)
GPT2 = dict(TOKENS, n_embd=16, n_layer=1, n_head=2, n_positions=16, initializer_range=0.1)
WHISPER = dict(
    TOKENS, d_model=16, num_mel_bins=8, max_source_positions=8, max_target_positions=16, init_std=0.1
)
WHISPER |= dict(decoder_start_token_id=1, begin_suppress_tokens=None)
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}

TIED = {"include": ["*", "lm_head", "model.embed_tokens"]}
CHECKPOINTS = {
    "conv1d-column-scales": ("gpt2", GPT2, dict(method="comb", bits=4, function="asinh", column_scales=True)),
    "embedding-and-head": ("llama", DECODER, dict(method="woq", bits=8, layers=TIED)),
    "experts": ("mixtral", EXPERTS, dict(method="woq", bits=2, group_size=16, symmetric=False)),
    "transposed-experts": ("gpt_oss", EXPERTS, dict(method="woq", bits=6)),
    "mixed-widths": ("llama", DECODER, dict(method="comb", function="auto", target_bits=5.5)),
    "awq": ("llama", DECODER, dict(method="awq", bits=7)),
    "hqq-bfloat16": ("llama", DECODER, dict(method="hqq", group_size=32)),
    "speech": ("whisper", WHISPER, dict(method="woq", bits=4)),
}


def random_model(family, sizes):
    auto = (
        transformers.AutoModelForSpeechSeq2Seq if family == "whisper" else transformers.AutoModelForCausalLM
    )
    torch.manual_seed(0)
    return auto.from_config(transformers.AutoConfig.for_model(family, **sizes)).eval()


def write_inputs():
    sizes = dict(DECODER, num_hidden_layers=2, intermediate_size=64, max_position_embeddings=128)
    random_model("llama", sizes).bfloat16().save_pretrained(FOLDER / "model")
    vocabulary = {word: index for index, word in enumerate(["<unk>", "<s>", "</s>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    special = dict(unk_token="<unk>", bos_token="<s>", eos_token="</s>")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(
        FOLDER / "model"
    )
    for name, words in (("test", 160), ("validation", 1600)):
        (FOLDER / f"{name}.txt").write_text(" ".join(random.Random(name).choices(WORDS, k=words)) + "\n")
    for spec in FIXTURES.glob("sweep/*.yaml"):
        shutil.copy(spec, FOLDER)


def write_results():
    from orchestrator.cli import main

    for command, spec in (("nightly", "grid.yaml"), ("run", "search.yaml")):
        try:
            main([command, str(FOLDER / spec), "--results", str(FOLDER / "results"), "--in-process"])
        except SystemExit as end:
            assert not end.code
    kept = shutil.ignore_patterns("reports", "*.lock")
    shutil.copytree(FOLDER, FIXTURES / "sweep", ignore=kept, dirs_exist_ok=True)


def write_checkpoints():
    ids = torch.arange(3, 11)[None]
    for name, (family, sizes, settings) in CHECKPOINTS.items():
        model, folder = random_model(family, sizes), FIXTURES / "checkpoints" / name
        calibration = torch.randint(48, (8, 16))
        quant.save_quantized(quant.quantize(model, calibration=calibration, **settings), folder)
        (folder / "README.md").unlink()
        inputs = {"input_ids": ids}
        if family == "whisper":
            inputs = {"input_features": torch.randn(1, 8, 16), "decoder_input_ids": ids}
        with torch.no_grad():
            logits = quant.load_quantized(folder)(**inputs).logits
        save_file(inputs | {"logits": logits}, folder / "expected.safetensors")


if __name__ == "__main__":
    origin = {
        "folder": str(FOLDER),
        "device_name": DEVICE_NAME,
        "cpu": [quant.hardware.cpu_name(), torch.backends.cpu.get_cpu_capability()],
        "libraries": quant.hardware.library_versions(),
    }
    quant.hardware.cpu_name = lambda: DEVICE_NAME
    socket.gethostname = platform.node = lambda: "fixture-host"
    for stale in ("sweep/results", "checkpoints"):
        shutil.rmtree(FIXTURES / stale, ignore_errors=True)
    FOLDER.mkdir()
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, FOLDER)
        write_inputs()
        write_results()
    write_checkpoints()
    (FIXTURES / "origin.json").write_text(json.dumps(origin, indent=1) + "\n")
