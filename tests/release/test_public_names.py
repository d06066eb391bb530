"""Every name, call, flag, spec key and column of each release still works. Never remove an entry here."""

import inspect
import json
import pkgutil
import re
from pathlib import Path

import pytest
import torch
import typer

from orchestrator.cli import build_app
from orchestrator.spec.json_schema import spec_schema
from orchestrator.store.schema import SCHEMA
from quantsweep import InputError, Job, Layer, Method, QuantsweepError, SweepSpec, load_results, quantize
from tests.release.stored import keys_of

SECOND = json.loads((Path(__file__).parent / "fixtures-2d144a4/interface.json").read_text())

# What release 4ffb8d7 listed in an `__all__` or named in its manual. A default of `...` is not a literal.
NAMES = """
orchestrator.SweepSpec(*, name='sweep', models, datasets, eval=..., calibration=None, methods, exclude=(),
    layers=..., seed=0, tolerances=..., resources=..., search=None)
orchestrator.SweepSpec.from_file(path)
orchestrator.SweepSpec.from_dict(data)
orchestrator.SweepSpec.combinations(self, only=None)
orchestrator.load_results(results='results', *, latest=True, bulky=False, columns=None, since=None,
    **filters)
orchestrator.run_sweep(spec, results='results', *, address=None, workers=None, force=False, only=None,
    in_process=False, wait=False)
orchestrator.importer.Imported(file, name, rows, collapsed, added, models)
orchestrator.importer.import_tables(paths, results)
orchestrator.report.write_reports(results, models=None)
orchestrator.run.RunOptions(results=..., address=None, workers=None, force=False, only=None,
    in_process=False, wait=False, kind='run', fresh_since=None, trial_keys=None,
    session=...)
orchestrator.run.execute(spec, options)
orchestrator.run.run_sweep(spec, results='results', *, address=None, workers=None, force=False, only=None,
    in_process=False, wait=False)
orchestrator.spec.Resources(*, device='auto', gpus=None, cpus=None, accelerator_type=None, timeout=7200.0,
    retries=2)
orchestrator.spec.Search(*, finalists=1, first_windows=4, max_windows=32, confidence=0.9, margin=0.05,
    screen=1.5, budget=None)
orchestrator.spec.Selector(fields)
orchestrator.spec.Selector.parse(text, labels)
orchestrator.spec.Selector.matches(self, model, dataset, method)
orchestrator.spec.SweepSpec(*, name='sweep', models, datasets, eval=..., calibration=None, methods,
    exclude=(), layers=..., seed=0, tolerances=..., resources=..., search=None)
orchestrator.spec.Tolerances(*, perplexity=0.005, wer=0.005, memory=0.05, time=0.2)
orchestrator.store.RunWriter(results, run_id)
orchestrator.store.RunWriter.add(self, row)
orchestrator.store.RunWriter.add_many(self, rows)
orchestrator.store.StoreError
orchestrator.store.load_results(results='results', *, latest=True, bulky=False, columns=None, since=None,
    **filters)
orchestrator.store.read_manifests(results)
orchestrator.store.read_rows(results, columns=None, filter=None)
orchestrator.store.write_manifest(results, manifest)
quant.load_quantized(folder, *, device='cpu', kernel='auto', trust_remote_code=False)
quant.quantize(model, method='woq', *, layers=None, calibration=None, seed=0, kernel='auto', **settings)
quant.save_quantized(model, folder, *, tokenizer=None, format='packed')
quant.data.DATASET_PRESETS
quant.data.Clip(name, audio, transcript)
quant.data.Data
quant.data.SpeechData(clips)
quant.data.SpeechData.kind
quant.data.SpeechData.fingerprint
quant.data.TextData(text)
quant.data.TextData.kind
quant.data.TextData.fingerprint
quant.data.load_calibration(dataset, calibration, scored)
quant.data.load_data(dataset, max_samples=None)
quant.export.load_quantized(folder, *, device='cpu', kernel='auto', trust_remote_code=False)
quant.export.save_quantized(model, folder, *, tokenizer=None, format='packed')
quant.session.RACE_WINDOW
quant.session.Session(device, cache_bytes=None)
quant.session.Session.check(self, trial, data, calibration=None)
quant.session.Session.run(self, trial, data, calibration=None, siblings=())
quant.session.Session.screen(self, trials, validation, reserved=16)
quant.session.Session.race(self, trial, validation, start, stop, calibration=None, reserved=16, siblings=())
quant.testing.CHECKS
quant.testing.check_method(method, *, only=None, device='cpu', **settings)
orchestrator.cli.main(args=None)
quant.errors.QuantsweepError
quant.errors.InputError
quant.errors.DeviceError
quant.errors.UnsupportedError
quant.methods.contract.Method(config, device, dtype, seed=0, kernel='auto')
quant.methods.contract.Method.version
quant.methods.contract.Method.supported_bits
quant.methods.contract.Method.settings
quant.methods.contract.Method.calibrated
quant.methods.contract.Method.prepare(self, layers)
quant.methods.contract.Method.quantize(self, job)
quant.methods.contract.Job(layer, weight, bits, hessian=None)
quant.packing.pack(codes, bits)
quant.packing.unpack(packed, bits, columns)
quant.stored.StoredWeight(rows, columns, bits)
quant.stored.StoredWeight.function
quant.stored.StoredWeight.kernel
quant.stored.StoredWeight.restore(self)
quant.stored.StoredWeight.restore_rows(self, index)
quant.stored.StoredWeight.forward(self, x, bias=None)
"""

COMMANDS = {
    "": "--version",
    "run": "SPEC --results --address --workers --force --only --in-process --wait --json",
    "plan": "SPEC --results --device --only --json",
    "status": "[RUN] --results --last --json",
    "functions": "--json",
    "report": "--results --json",
    "import": "FILES --results --json",
    "best": "--model --max-size-mb --max-bits --max-kl --max-wer --min-accuracy --dataset --setting --results --json",
    "nightly": "SPEC --results --address --workers --wait --in-process --json",
    "compare": "[RUNS] --sweep --all --results --json",
    "accept": "RUN --sweep --results",
    "export": "TRIAL_ID FOLDER --format --device --results",
    "schedule": "",
    "schedule add": "SPEC --at --results --name --env-file --address --workers --wait "
    "--print --out --image --claim --crontab",
    "schedule list": "--crontab --json",
    "schedule remove": "NAME --crontab",
}

METHODS = {
    "base": "Base",
    "woq": "Woq",
    "ao_woq": "AoWoq",
    "comb": "Comb",
    "hqq": "Hqq",
    "nf4": "Nf4",
    "fp8": "Fp8",
    "gptq": "Gptq",
    "awq": "Awq",
}

SOURCE = {"path": "owner/data", "config": "plain", "split": "test", "column": "text", "revision": "main"}
EVERY_KEY = {
    "name": "all",
    "models": [
        {
            "name": "m",
            "path": "owner/model",
            "revision": "main",
            "dtype": "float16",
            "trust_remote_code": True,
        }
    ],
    "datasets": [{"name": "d", **SOURCE}],
    "calibration": {**SOURCE, "windows": 4},
    "eval": dict(
        window=64,
        max_tokens=128,
        bos="window",
        max_samples=2,
        language="fr",
        kernel="plain",
        cuda_graphs=True,
    ),
    "layers": {"include": ["*"], "skip": ["lm_head"]},
    "seed": 3,
    "tolerances": {"perplexity": 0.1, "wer": 0.2, "memory": 0.3, "time": 0.4},
    "resources": dict(device="cuda", gpus=0.5, cpus=2, accelerator_type="A100", timeout=60, retries=1),
    "search": dict(
        finalists=2, first_windows=8, max_windows=16, confidence=0.8, margin=0.1, screen=2, budget=60
    ),
}
EVERY_SETTING = [
    dict(method="woq", bits=3, clip=0.01, group_size=64, symmetric=False),
    dict(method="woq", target_bits=4.5, weighted=True, rounding="gptq", sequential=True, column_scales=True),
    dict(method="comb", bits=4, function="log(sin)", params="nlr_t_lin"),
]

COLUMNS = """
accuracy bits clip dataset method model params peak_mem_alloc_mb peak_mem_reserv_mb perplexity time_ms wer
run_id sweep trial_id trial_key reused_from imported_from created_at status error attempts function
group_size calibration protocol window dtype seed bits_per_weight model_size_mb quantized_fraction
kl_divergence top1_agreement perplexity_delta perplexity_delta_stderr eval_tokens eval_samples prefill_ms
time_ms_iqr yardstick_ms quantize_s eval_s trial_s shared_timing cuda_graphs compute_dtype kernel device
device_name threads node gpu_id model_fingerprint dataset_fingerprint calibration_fingerprint torch_version
transformers_version torchao_version quantsweep_version evidence settings window_nll window_kl clip_errors
clip_words layer_errors
"""


@pytest.mark.parametrize(
    "entry", [*re.split(r"\n(?! )", NAMES.strip()), *SECOND["names"]], ids=lambda entry: entry.split("(")[0]
)
def test_a_name_imports_and_accepts_the_same_calls(entry):
    name, bracket, parameters = entry.partition("(")
    found = pkgutil.resolve_name(name)
    if not bracket:
        return
    then = inspect.signature(eval(f"(lambda {parameters[:-1]}: None)"))
    now = inspect.signature(found)
    for position, old in enumerate(then.parameters.values()):
        if old.kind is old.VAR_KEYWORD:
            assert old.kind in [new.kind for new in now.parameters.values()]
            continue
        new = now.parameters[old.name]
        if old.kind is old.POSITIONAL_OR_KEYWORD:
            assert (new.kind, list(now.parameters).index(old.name)) == (old.kind, position)
        if old.default not in (old.empty, ...):
            assert new.default == old.default, old.name
    required = [
        old
        for old in then.parameters.values()
        if old.default is old.empty and old.kind is not old.VAR_KEYWORD
    ]
    now.bind(**{old.name: None for old in required})  # so nothing else has become required


def test_the_errors_keep_their_base_classes():
    for name in (
        "quant.errors:DeviceError",
        "quant.errors:UnsupportedError",
        "orchestrator.store:StoreError",
    ):
        assert issubclass(pkgutil.resolve_name(name), QuantsweepError)
    assert issubclass(InputError, QuantsweepError) and issubclass(InputError, ValueError)


@pytest.mark.parametrize("name, cls", METHODS.items())
def test_a_class_path_that_rows_store_resolves(name, cls):
    assert issubclass(pkgutil.resolve_name(f"quant.methods.{name}:{cls}"), Method)


def test_a_method_is_given_what_the_manual_promised(monkeypatch):
    woq, seen = pkgutil.resolve_name("quant.methods.woq:Woq"), []
    original = woq.quantize
    monkeypatch.setattr(woq, "quantize", lambda self, job: seen.append((self, job)) or original(self, job))
    model = torch.nn.Sequential(torch.nn.Linear(16, 8))
    quantize(model, "woq", bits=3, group_size=8, seed=5)
    ((method, job),) = seen
    assert (method.config.bits, method.config.options, method.seed, method.group_size) == (3, {}, 5, 8)
    assert (method.device, method.compute_dtype) == (torch.device("cpu"), torch.float32)
    assert isinstance(job, Job) and isinstance(job.layer, Layer)
    assert (job.layer.name, job.layer.rows, job.layer.columns, job.bits, job.hessian) == ("0", 8, 16, 3, None)
    assert torch.equal(job.weight, model[0].weight)


@pytest.mark.parametrize("words, usage", [*COMMANDS.items(), *SECOND["commands"].items()])
def test_a_command_keeps_its_arguments_and_flags(words, usage):
    command = typer.main.get_command(build_app())
    for word in words.split():
        command = command.commands[word]
    flags = {flag for parameter in command.params for flag in parameter.opts}
    then = usage.split()
    assert {flag for flag in then if flag.startswith("--")} <= flags
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    assert len(arguments) >= sum(not word.startswith("--") for word in then)
    required = [parameter for parameter in arguments if parameter.required]
    assert len(required) <= sum(word[0].isupper() for word in then)
    assert all(
        parameter.opts[0] in then
        for parameter in command.params
        if parameter.required and parameter not in arguments
    )


def holds(whole, part):
    if isinstance(part, dict):
        return all(holds(getattr(whole, key), value) for key, value in part.items())
    if isinstance(part, list):
        return all(holds(*pair) for pair in zip(whole, part, strict=True))
    return whole == part


def test_every_key_of_a_spec_is_still_read():
    dropped = {"method": "woq", "bits": 8}
    exclude = [{"model": "m", "dataset": "d", **dropped}]
    spec = SweepSpec.from_dict(EVERY_KEY | {"methods": [*EVERY_SETTING, dropped], "exclude": exclude})
    assert holds(spec, EVERY_KEY)
    assert holds([method for _, _, method in spec.combinations()], [{"method": "base"}, *EVERY_SETTING])


def test_every_column_is_still_there():
    assert set(COLUMNS.split()) <= set(
        load_results(Path(__file__).parent / "fixtures/sweep/results", bulky=True).columns
    )
    assert SECOND["columns"].items() <= {field.name: str(field.type) for field in SCHEMA}.items()


def test_the_schema_of_a_spec_keeps_every_key():
    assert {"search.max_size_mb", "methods.target_mb"} <= set(SECOND["keys"]) <= keys_of(spec_schema())
