"""Made-up rows and runs, for tests of what reads the store. Their settings and keys are real."""

import itertools
import math
from datetime import UTC, datetime, timedelta

import numpy as np

from orchestrator.run.rows import naming_columns
from orchestrator.store import RunWriter, write_manifest
from orchestrator.store.manifest import Manifest, RowRef
from quant.config import CalibrationConfig, DatasetConfig, EvalConfig, MethodConfig
from quant.config.functions import POOL
from quant.config.model import ResolvedModel
from quant.config.trial import make_trial

FIRST_NIGHT = datetime(2025, 1, 1, 2, tzinfo=UTC)
WINDOWS = np.array([0.8, 1.1, 0.9, 1.3, 1.0, 0.7, 1.2, 1.0])  # how hard each is; their mean is 1


def row(method="woq", bits=4, *, kl=None, model="m", dataset="text", window=512, checkpoint="a" * 16,
        text="t" * 16, calibration="other.txt", device_name="Test CPU", options=None, dtype="float32",
        graphs=False, **columns):  # fmt: skip
    """A working row whose KL falls fourfold with each bit, unless told otherwise."""
    settings = {"method": method, "bits": None if method == "base" else bits, **(options or {})}
    trial = make_trial(
        ResolvedModel(name=model, path="org/model", fingerprint=checkpoint, kind="text", dtype=dtype),
        DatasetConfig(name=dataset, path="/data/text.txt"),
        text,
        MethodConfig(**settings),
        device="cuda" if graphs else "cpu",
        eval=EvalConfig(window=window, cuda_graphs=graphs),
        calibration=CalibrationConfig(path=f"/data/{calibration}"),
        calibration_fingerprint=calibration,
    )
    stored = 32 if method == "base" else bits + 0.02
    kl = 0.0 if method == "base" else 0.64 / 4 ** (bits - 4) if kl is None else kl
    size = 110 + 13 * stored
    facts = {
        **naming_columns(trial, device_name),
        "trial_id": trial.trial_id,
        "method": trial.method.label,
        "function": trial.method.function,
        "bits": trial.nominal_bits,
        "clip": trial.method.clip,
        "protocol": trial.protocol,
        "window": window,
        "dtype": dtype,
        "cuda_graphs": graphs,
        "device": trial.device,
        "device_name": device_name,
        "threads": 2,
        "model_fingerprint": checkpoint,
        "dataset_fingerprint": text,
        "torch_version": "2.0",
        "status": "ok",
    }
    scores = {
        "accuracy": 0.42 * math.exp(-kl / 3),
        "perplexity": 20 * math.exp(kl),
        "kl_divergence": kl,
        "kl_noise": 0.0,
        "logits_dtype": "float32",
        "top1_agreement": math.exp(-math.sqrt(kl) / 2),
        "window_kl": (kl * WINDOWS).tolist(),
        "window_nll": (math.log(20) + kl * WINDOWS).tolist(),
        "eval_tokens": len(WINDOWS) * window,
        "bits_per_weight": stored,
        "quantized_fraction": 0.0 if method == "base" else 0.8,
        "model_size_mb": size,
        "peak_mem_alloc_mb": size + 10,
        "peak_mem_reserv_mb": size + 10,
        "time_ms": 20 + stored,
    }
    return facts | (scores if columns.get("status", "ok") in ("ok", "collapsed") else {}) | columns


def comb(function="asinh", bits=4, params="nlr", options=None, **columns):
    return row("comb", bits, options={"function": function, "params": params, **(options or {})}, **columns)


def store_run(results, rows, night=0, sweep="s", kind="run", state="done", spec=None):
    """Stores the rows with their manifest, as the run of one night."""
    started = FIRST_NIGHT + timedelta(days=night)
    run_id = f"{started:%Y%m%d-%H%M%S}-{sweep}"
    stamped = [
        {"sweep": sweep, "created_at": started + timedelta(seconds=i), **r} for i, r in enumerate(rows)
    ]
    with RunWriter(results, run_id) as writer:
        for first in range(0, len(stamped), 256):
            writer.add_many(stamped[first : first + 256])
    references = [
        RowRef(run_id=run_id, **{k: r[k] for k in ("trial_key", "trial_id", "status")}) for r in rows
    ]
    manifest = Manifest(
        run_id=run_id,
        sweep=sweep,
        kind=kind,
        state=state,
        started_at=started,
        spec=spec or {},
        rows=references,
    )
    write_manifest(results, manifest)
    return manifest


def large_sweep(model="m"):
    """500 rows: 19 functions × 5 widths × 5 recipes beside other methods, a few of them broken."""
    random = np.random.default_rng(0)
    skill = dict(zip(POOL, random.lognormal(0, 0.45, len(POOL)), strict=True))
    recipes = {"nlr": 0.8, "nlr_t_lin": 0.75, "norm_nlr": 0.9, "rnd_naive_t": 1.3, "ones_naive": 2.0}
    rows = [row("base", model=model), *(row("woq", bits, model=model) for bits in range(3, 9))]
    rows += [row("ao_woq", 4, kl=0.33, model=model, bits_per_weight=4.5, model_size_mb=168.5)]
    rows += [
        row("ao_woq", 8, model=model),
        row("woq", 2, kl=9.0, model=model, status="collapsed", error="broken"),
    ]
    for function, (recipe, factor), bits in itertools.product(POOL, recipes.items(), range(4, 9)):
        kl = 0.64 / 4 ** (bits - 4) * skill[function] * factor * random.lognormal(0, 0.05)
        fate = {}
        if kl > 2:
            fate = {"status": "collapsed", "error": "perplexity is over 100 times the baseline's"}
        elif random.random() < 0.01:
            fate = {"status": "failed", "error": "out of memory: tried to allocate 2.1 GB"}
        rows.append(comb(function.name, bits, recipe, kl=kl, model=model, **fate))
    for function, bits in itertools.product(("asinh", "log", "erf"), range(3, 8)):
        kl = 0.1 / 4 ** (bits - 4) * random.lognormal(0, 0.1)
        rows.append(comb(function, bits, options={"weighted": True, "rounding": "gptq"}, kl=kl, model=model))
    return rows
