"""A session without torch that does what `script.json`, beside its model's folder, tells it to."""

import json
import logging
import os
import random
import signal
import threading
import time
from pathlib import Path

import orchestrator
from quant.config.functions import BY_NAME
from quant.config.hardware import cpu_name
from quant.config.measurement import Forecast, Measurement, Progress, Validation
from quant.errors import DeviceError, InputError

SESSION = f"{__name__}:ScriptedSession"


def true_kl(trial):
    """asinh is best, atan 1% behind, and the others ever worse."""
    rank = BY_NAME[trial.method.function].id if trial.method.function else 19
    return {"asinh": 0.100, "atan": 0.101}.get(trial.method.function, 0.115 + 0.01 * rank)


class ScriptedSession:
    device_memory_bytes = None

    def __init__(self, device, cache_bytes=None, **share):
        self.share, self.local = share, threading.local()
        self.local.opened_here = True
        self.device_name = os.environ.get("STANDIN_DEVICE", cpu_name())
        if os.environ.get("STANDIN_BROKEN"):
            raise DeviceError("torch cannot use the GPU")

    def check(self, trial, data, calibration=None):
        if self._act("check", trial) == "refuse":
            raise InputError(f"{trial.model.name} is refused")

    def run(self, trial, data, calibration=None, siblings=()):
        action = self._act("run", trial, siblings=[each.trial_id for each in siblings])
        if action == "note":
            return Measurement(
                kl_divergence=0.1,
                model_size_mb=1,
                logits_dtype="float32",
                notes="It was timed eagerly.",
                streamed=True,
                load_s=2.0,
                reference_s=3.0,
                calibration_s=4.0,
                quantize_s=9.0,
                eval_s=6.0,
            )
        if action == "oom":
            return Measurement("failed", "out of memory: tried to allocate 9 GiB")
        if action == "leak":
            logging.getLogger("quant").error("sent Authorization: %s", os.environ["HF_TOKEN"])
            return Measurement("failed", f"401 for token {os.environ['HF_TOKEN']}")
        bits = trial.nominal_bits
        kl = true_kl(trial) if trial.method.function else 4.0**-bits
        sizes = dict.fromkeys(
            ["bits_per_weight", "model_size_mb", "peak_mem_alloc_mb", "peak_mem_reserv_mb"], bits
        )
        # `eval_s` holds the time at which the trial ended.
        return Measurement(
            logits_dtype="float32",
            perplexity=10 + kl,
            kl_divergence=kl,
            accuracy=0.5,
            eval_tokens=256,
            eval_s=time.time(),
            **sizes,
        )

    def screen(self, trials, validation, reserved):
        self._act("screen", trials[0])
        return [true_kl(trial) for trial in trials]

    def race(self, trial, validation, start, stop, calibration=None, siblings=(), reserved=16):
        if self._act("race", trial, windows=[start, stop]) == "nan":
            return [float("nan")] * (stop - start)
        # Windows differ far more than candidates do, so only a paired test can tell the candidates apart.
        return [
            true_kl(trial)
            + random.Random(i).uniform(0, 1e-1)
            + random.Random(f"{trial.trial_id}{i}").gauss(0, 2e-3)
            for i in range(start, stop)
        ]

    def forecast(self, trial, calibration=None):
        self._act("forecast", trial)
        return Forecast(trial.nominal_bits, ["vllm (SM80+)"], 0.5 * 4.0**-trial.nominal_bits)

    def validate(self, trial, validation, count, calibration=None, reserved=16):
        self._act("validate", trial)
        kl = 4.0**-trial.nominal_bits * (0.8 if trial.method.tune else 1)
        return Validation(trial.nominal_bits, ["vllm (SM80+)"], [kl * (1 + i % 2 / 10) for i in range(count)])

    def _act(self, call, trial, **facts):
        folder = Path(trial.model.path).resolve().parent
        name = f"{call} {trial.method.function or trial.method.bits or 'base'}"
        event = {
            "name": name,
            "model": trial.model.name,
            "trial_id": trial.trial_id,
            "pid": os.getpid(),
            "at": time.time(),
        }
        event |= dict(code=orchestrator.__file__, gpu=os.environ.get("CUDA_VISIBLE_DEVICES"), **facts)
        event |= dict(share=self.share, same_thread=hasattr(self.local, "opened_here"))
        with open(folder / "events.jsonl", "a") as file:
            file.write(json.dumps(event) + "\n")
        script = folder / "script.json"
        actions = json.loads(script.read_text()) if script.exists() else {}
        action = actions.get(name, actions.get(call))
        if action == "crash":
            os.write(2, b"last words of the worker\n")
            os.kill(os.getpid(), signal.SIGKILL)
        if action == "hang":
            time.sleep(600)
        if action == "raise":
            raise RuntimeError("a bug in the method")
        if action == "gate":
            self.progress = Progress("quantize", 3, 14)
            while not (folder / "open").exists():
                time.sleep(0.05)
        if isinstance(action, float):
            time.sleep(action)
        return action
