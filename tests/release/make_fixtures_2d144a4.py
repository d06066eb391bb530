"""Writes fixtures-2d144a4/ with the code of that release. Its specs and its program are the input.

    git worktree add ../release 2d144a4
    PYTHONPATH=../release OMP_NUM_THREADS=1 python tests/release/make_fixtures_2d144a4.py

The release runs in a fixed folder under a made-up host and device name, so its files are kept exactly as it wrote them.
"""

import contextlib
import inspect
import json
import os
import pkgutil
import platform
import random
import runpy
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import torch
import transformers
import typer
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import quant.config.hardware as hardware

FIXTURES = Path(__file__).resolve().parent / "fixtures-2d144a4"
FOLDER = Path("/tmp/quantsweep-fixture")
DEVICE_NAME = "Fixture CPU"
WORDS = [a + b for a in "bdgkmnpst" for b in "aeiou"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
COMMANDS = [
    "nightly grid.yaml",
    "run chats.yaml",
    "auto ./model --out auto-gguf",
    "auto ./model --out auto-vllm --for vllm --data ./validation.txt --max-size-mb 0.06",
]
PUBLIC = """
quantsweep quant quant.config quant.data quant.export quant.session quant.testing orchestrator orchestrator.importer
orchestrator.merge orchestrator.report orchestrator.run orchestrator.spec orchestrator.store
"""

DECODER = dict(hidden_size=32, num_attention_heads=2, num_key_value_heads=1, initializer_range=0.1)
DECODER |= dict(tie_word_embeddings=True)
CHECKPOINTS = {
    "folded-awq": dict(method="awq", bits=4, group_size=16),
    "tuned-gptq": dict(method="gptq", bits=3, symmetric=False, tune=2),
    "nf4": dict(method="nf4"),
    "mxfp4": dict(method="mxfp4"),
    "nvfp4-rounded-inputs": dict(method="nvfp4", activations="fp4"),
    "fp8-rounded-inputs": dict(method="fp8", activations="fp8", static_activations=True, kv_cache="fp8"),
}


def helper(name):
    """A function of the stored.py beside this file. An import would look in the release's own tests."""
    return runpy.run_path(str(FIXTURES.parent / "stored.py"))[name]


def random_llama(**sizes):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER, **sizes)).eval()


def write_inputs():
    sizes = dict(vocab_size=258, intermediate_size=256, num_hidden_layers=2, max_position_embeddings=64)
    random_llama(**sizes, bos_token_id=257, eos_token_id=257).bfloat16().save_pretrained("model")
    entries = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ba"]
    tokenizer = Tokenizer(models.BPE({entry: index for index, entry in enumerate(entries)}, [("b", "a")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained("model")
    draw = random.Random(0)

    def words(count):
        return " ".join(draw.choices(WORDS, k=count))

    for name, lines in (("test", 4), ("validation", 160)):
        Path(f"{name}.txt").write_text("".join(words(20) + "\n" for _ in range(lines)))
    chats = [[{"role": role, "content": words(6)} for role in ("user", "assistant")] for _ in range(32)]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    for spec in FIXTURES.glob("sweep/*.yaml"):
        shutil.copy(spec, FOLDER)


def succeed(*arguments):
    from orchestrator.cli import main

    try:
        main(list(map(str, arguments)))
    except SystemExit as end:
        assert not end.code, arguments


def write_results():
    for command in COMMANDS:
        succeed(*command.split(), "--in-process")
    kept = shutil.ignore_patterns("reports", "*.lock")
    shutil.copytree(FOLDER, FIXTURES / "sweep", ignore=kept, dirs_exist_ok=True)


def write_predictions():
    """What each row's export predicts. The weights are still in the cache, so they are those that were measured."""
    from quantsweep import load_results

    ids = torch.randint(256, (2, 32), generator=torch.Generator().manual_seed(0))
    predicted = {}
    for row in load_results(status="ok").query("method != 'base'").itertuples():
        with tempfile.TemporaryDirectory() as out:
            succeed("export", row.trial_id, out)
            predicted[row.trial_id] = helper("some_logits")(helper("exported_model")(Path(out), "model"), ids)
    save_file(predicted | {"input_ids": ids}, FIXTURES / "predictions.safetensors")


def write_checkpoints():
    import quantsweep

    ids = torch.arange(3, 11)[None]
    for name, settings in CHECKPOINTS.items():
        model = random_llama(vocab_size=48, intermediate_size=32, num_hidden_layers=1)
        folder = FIXTURES / "checkpoints" / name
        calibration = torch.randint(48, (8, 16))
        quantsweep.save_quantized(quantsweep.quantize(model, calibration=calibration, **settings), folder)
        (folder / "README.md").unlink()
        with torch.no_grad():
            logits = quantsweep.load_quantized(folder, kernel="plain")(ids).logits
        save_file({"input_ids": ids, "logits": logits}, folder / "expected.safetensors")


def write_interface():
    """The public names with their parameters, the commands with their flags, the spec's keys and the columns."""
    from orchestrator.cli import build_app
    from orchestrator.spec.json_schema import spec_schema
    from orchestrator.store.schema import SCHEMA

    def call(name):
        found = pkgutil.resolve_name(name)
        if not inspect.isfunction(found) and not (
            inspect.isclass(found) and not issubclass(found, Exception)
        ):
            return name
        signature = inspect.signature(found)
        parameters = [
            each.replace(annotation=each.empty, default=literal(each.default))
            for each in signature.parameters.values()
        ]
        return f"{name}{inspect.Signature(parameters)}".replace("Ellipsis", "...")

    def literal(default):
        plain = default is inspect.Parameter.empty or type(default) in (type(None), bool, int, float, str)
        return default if plain else ...

    def commands(command, words=()):
        flags = [
            flag
            if each.param_type_name == "option"
            else flag.upper()
            if each.required
            else f"[{flag.upper()}]"
            for each in command.params
            for flag in each.opts
            if "completion" not in flag and (flag.startswith("--") or each.param_type_name == "argument")
        ]
        found = {" ".join(words): " ".join(flags)}
        for word, below in getattr(command, "commands", {}).items():
            found |= commands(below, (*words, word))
        return found

    interface = {
        "names": [call(f"{module}.{name}") for module in PUBLIC.split() for name in exported(module)],
        "commands": commands(typer.main.get_command(build_app())),
        "columns": {field.name: str(field.type) for field in SCHEMA},
        "keys": sorted(helper("keys_of")(spec_schema())),
    }
    (FIXTURES / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")


def exported(module):
    return pkgutil.resolve_name(module).__all__


if __name__ == "__main__":
    head = subprocess.check_output(
        ["git", "rev-parse", "HEAD"], cwd=Path(hardware.__file__).parent, text=True
    )
    assert head.startswith("2d144a4"), "PYTHONPATH must name a checkout of the release"
    origin = {
        "folder": str(FOLDER),
        "device_name": DEVICE_NAME,
        "cpu": [hardware.cpu_name(), torch.backends.cpu.get_cpu_capability()],
        "python": platform.python_version(),
        "libraries": hardware.library_versions(),
    }
    hardware.cpu_name = lambda: DEVICE_NAME
    socket.gethostname = platform.node = lambda: "fixture-host"
    for stale in [FIXTURES / "checkpoints", *FIXTURES.glob("sweep/*/")]:
        shutil.rmtree(stale, ignore_errors=True)
    for stale in FIXTURES.glob("sweep/auto-*.yaml"):
        stale.unlink()
    FOLDER.mkdir()
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, FOLDER)
        cache = cleanup.enter_context(tempfile.TemporaryDirectory())
        os.environ.update(QUANTSWEEP_CACHE=cache, QUANTSWEEP_LLAMA_CPP=cache)  # which has no llama-bench
        cleanup.enter_context(contextlib.chdir(FOLDER))
        write_interface()
        write_inputs()
        write_checkpoints()
        write_results()
        write_predictions()
        runpy.run_path(str(FIXTURES / "program.py"))
    (FIXTURES / "origin.json").write_text(json.dumps(origin, indent=1) + "\n")
