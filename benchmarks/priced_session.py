"""A session that computes nothing. It goes through the pieces that a real one would, and sleeps for their prices.

The order of the steps and the sizes of the pieces are written here after `quant.runtime`, and must follow it.
"""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from benchmarks.counter import HOST_BYTES_PER_S
from benchmarks.prices import HELD_TOGETHER, SCORED_TOKENS, Prices, kind_of
from benchmarks.simulated_ray import Future, SimulatedRay
from orchestrator.planning.estimate import READ_BYTES, WRITE_BYTES
from quant.config.measurement import Forecast, Measurement, Validation
from quant.config.trial import Trial
from quant.crew import in_crew, is_first, last_mark, leave_if_dismissed, leave_mark, shared, without_waiting
from quant.methods.steps.descent import MARKED_STEPS
from quant.models.layers import Layer

IMPORT_S = 15.0  # of torch and transformers in a new process
DISK_BYTES_PER_S = 2e9  # of all a node's writes together. Reads come from its memory.
COPY_BYTES_PER_S = 5e9  # into Ray's store or out of it
TUNED_TOKENS, _PORTIONS, _SENSITIVITY_WINDOWS = 512, 8, 32
_LEADERS = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


class Candidate(NamedTuple):
    size_mb: float
    kl: float
    tensors: dict[Layer, str]
    """Candidates share the tensors that have the same names."""
    tuned_numbers: float


@dataclass
class Machine:
    """One node with one model, and all that its workers share."""

    clock: SimulatedRay
    prices: Prices
    layers: list[Layer]
    candidate: Callable[[Trial], Candidate]
    weight_bytes: float
    hidden: int
    spare_bytes: float
    """Of a GPU, for Hessians."""
    streamed: bool
    documents: int
    """Of one batch."""
    files: set[object] = field(default_factory=set)
    disk_busy_until: float = 0.0

    def write(self, size: float, name: object = None) -> None:
        self.disk_busy_until = max(self.disk_busy_until, self.clock.now) + size / DISK_BYTES_PER_S
        self.clock.sleep(max(size / WRITE_BYTES, self.disk_busy_until - self.clock.now))
        self.files.add(name)

    @functools.cached_property
    def blocks(self) -> list[list[Layer]]:
        found: dict[str, list[Layer]] = {}
        for layer in sorted(self.layers, key=lambda layer: layer.kind == "embedding"):
            found.setdefault(".".join(layer.path.split(".")[:3]), []).append(layer)
        return list(found.values())


def _hessian(layer: Layer) -> tuple[str, float]:
    """Its name and its bytes."""
    parent, _, kind = layer.path.rpartition(".")
    return f"{parent}.{_LEADERS.get(kind, kind)}", 4 * layer.columns * (layer.columns + 259)


class PricedSession:
    machine: Machine
    device_name, device_memory_bytes = "H100", None

    def __init__(self, device: str, cache_bytes: int | None = None) -> None:
        self._clock, self._prices = self.machine.clock, self.machine.prices
        self._upload_s = self.machine.streamed * self.machine.weight_bytes / HOST_BYTES_PER_S
        self._held: set[object] = set()
        self._spare, self._writes = self.machine.spare_bytes, deque[Future]()
        self._clock.sleep(IMPORT_S)

    def check(self, *_: object) -> None:
        self._clock.sleep(2)

    def write(self, trial: Trial, amounts: Sequence[Any]) -> list[np.ndarray]:
        self._load()
        self._spend(self._upload_s)  # to round a copy that fits
        lengths = []
        for length in sorted({each.length for each in amounts}, reverse=True):
            lengths += [length] * -(
                -sum(e.count for e in amounts if e.length == length) // self.machine.documents
            )
        step = self._prices["rounded written step" if self.machine.streamed else "written step"]
        self._pieces("write", [length * step for length in lengths])
        return [np.zeros((each.count, each.length), np.int64) for each in amounts]

    def forecast(self, trial: Trial, calibration: object) -> Forecast:
        self._load()
        self._allocate(trial)
        self._table("harms", trial)
        self._spend(0.5)
        found = self.machine.candidate(trial)
        return Forecast(found.size_mb, ["llama.cpp", "vllm"], found.kl)

    def validate(self, trial: Trial, data: object, count: int, *_: object) -> Validation:
        tokens, found = count * (trial.eval.window or 0), self.machine.candidate(trial)
        self._load()
        self._reference("validation", tokens)
        self._quantize(trial)
        self._score(trial, "validation", tokens)
        self._spend(0.5)
        return Validation(found.size_mb, ["llama.cpp", "vllm"], [found.kl] * count)

    def run(self, trial: Trial, *_: object, **__: object) -> Measurement:
        self._load()
        self._test_reference(trial)
        self._once("noise", lambda: self._pieces("noise", [self._prices["noise"] + 2 * self._upload_s]))
        if not trial.method.quantizes:
            self._reply(trial)
            self._spend(0 if self.machine.streamed else 37 * self._prices["reply step"])
            return Measurement(logits_dtype="float32")
        self._quantize(trial)
        self._test(trial)
        self._reply(trial)
        self._spend(0.5 + self._prices["probe"] * (trial.method.method not in ("gguf", "imatrix")))
        size = 1e6 * self.machine.candidate(trial).size_mb
        self._spend(size / HOST_BYTES_PER_S + size / COPY_BYTES_PER_S)  # the fingerprints of its tensors
        self.machine.write(size * bool(trial.method.tune))
        return Measurement(logits_dtype="float32")

    def help(self, trial: Trial, *_: object) -> None:
        self._load()
        without_waiting(lambda: self._original_reply(trial))
        without_waiting(lambda: self._test_reference(trial))
        if trial.method.quantizes:
            self._quantize(trial)
            without_waiting(lambda: self._reply(trial))
            self._test(trial)
            self._reply(trial)

    def _spend(self, seconds: float) -> None:
        leave_if_dismissed()
        self._clock.sleep(seconds)

    def _once(self, name: object, work: Callable[[], object], where: set[object] | None = None) -> None:
        if name not in (where := self._held if where is None else where):
            work()
            where.add(name)

    def _pieces(self, name: object, seconds: Sequence[float], size: float = 0.0) -> None:
        """In a crew each value of this size is copied to the host, into Ray's store, and from there to the others."""
        moved, own = in_crew() * size, set()

        def work(place: int) -> None:
            self._spend(seconds[place] + moved / HOST_BYTES_PER_S + moved / COPY_BYTES_PER_S)
            own.add(place)

        for place, _ in enumerate(shared(lambda place: [name, place], range(len(seconds)), work)):
            self._spend((place not in own) * (2 * moved / COPY_BYTES_PER_S + moved / HOST_BYTES_PER_S))

    def _later(self, work: Callable[[], object]) -> None:
        if len(self._writes) >= 4:
            self._clock.get(self._writes.popleft())
        before = self._writes[-1] if self._writes else self._clock.put(None)
        self._writes.append(self._clock.spawn(lambda: (self._clock.get(before), work())))

    def _flush(self) -> None:
        while self._writes:
            self._clock.get(self._writes.popleft())

    def _read(self, size: float) -> None:
        self._spend(size / READ_BYTES + size / HOST_BYTES_PER_S)

    def _load(self) -> None:
        size = self.machine.weight_bytes * (not self.machine.streamed)
        self._once("weights", lambda: self._clock.sleep(size / READ_BYTES + size / HOST_BYTES_PER_S))

    def _batches(self, price: str, tokens: int) -> list[float]:
        first = SCORED_TOKENS if tokens <= 2 * SCORED_TOKENS else 4096  # the validation text is halved
        sizes = [first] + [min(SCORED_TOKENS, left) for left in range(tokens - first, 0, -SCORED_TOKENS)]
        return [self._prices[price] * max(0.5, size / SCORED_TOKENS) for size in sizes]

    def _reference(self, text: str, tokens: int) -> None:
        seconds = self._batches("reference", tokens)
        seconds = [sum(seconds) + self._upload_s] if self.machine.streamed else seconds
        size = 2 * tokens * self.machine.hidden / len(seconds)
        self._once(text, lambda: self._pieces(text, seconds, size))

    def _test_reference(self, trial: Trial) -> None:
        self._reference("test", trial.eval.max_tokens or 0)

    def _score(self, trial: Trial, text: str, tokens: int) -> None:
        self._pieces([trial.trial_id, text], self._batches("score", tokens))

    def _test(self, trial: Trial) -> None:
        self._test_reference(trial)
        self._score(trial, "test", trial.eval.max_tokens or 0)

    def _original_reply(self, trial: Trial) -> None:
        seconds = trial.eval.answer_tokens * (self._prices["reply step"] + self._upload_s)
        self._once("replies", lambda: self._pieces("replies", [seconds] * bool(trial.eval.answers)))

    def _reply(self, trial: Trial) -> None:
        self._original_reply(trial)
        if trial.eval.answers and trial.method.quantizes:
            step = self._prices["rounded reply step" if self.machine.streamed else "restored reply step"]
            self._pieces([trial.trial_id, "replies"], [trial.eval.answer_tokens * step])
            self._pieces([trial.trial_id, "readings"], [1.5 * self._prices["reference"] + self._upload_s])

    def _windows(self, trial: Trial) -> int:
        return trial.calibration.windows if trial.calibration else 0

    def _allocate(self, trial: Trial) -> None:
        if trial.method.target_bits:
            self._table("widths", trial)
        if trial.method.target_mb:
            self._table("harms", trial)

    def _table(self, kind: str, trial: Trial) -> None:
        def fisher() -> None:
            if is_first("Hessians"):
                self._through(trial, str, [], lambda _: None)
            seconds = [self._prices["sensitivity"] + 2 * self._upload_s]
            self._pieces(
                "fisher", seconds * _SENSITIVITY_WINDOWS, 8 * sum(e.rows for e in self.machine.layers)
            )
            self._pieces("embeddings", seconds * 2 * (trial.method.method == "gguf"))

        name = (
            kind,
            trial.method.group_size,
            trial.method.symmetric,
            trial.method.target_bits if kind == "fold" else 0,
        )
        layers = [layer for layer in self.machine.layers if f"{kind}:{kind_of(layer)}" in self._prices]

        def work(layer: Layer) -> None:
            self._spend(self._prices[f"{kind}:{kind_of(layer)}"])

        if kind != "fold":
            self._once("fisher", fisher, self.machine.files)
        self._once(
            name,
            lambda: self._through(trial, lambda layer: [name, layer.name], layers, work),
            self.machine.files,
        )

    def _gather(self, trial: Trial, block: list[Layer]) -> None:
        if len(block) > 1:
            self._spend(self._windows(trial) * self._prices["block summed"] + self._prices["block factored"])
        self._spend(self._upload_s / len(self.machine.blocks))
        for name, size in dict(map(_hessian, block)).items():
            self._spend(size / HOST_BYTES_PER_S)
            self._later(functools.partial(self.machine.write, size))
            self._hold(name, size)

    def _hold(self, name: str, size: float) -> None:
        if size <= self._spare and name not in self._held:
            self._held.add(name)
            self._spare -= size

    def _through(
        self,
        trial: Trial,
        name: Callable[[Layer], object],
        layers: list[Layer],
        work: Callable[[Layer], None],
    ) -> None:
        """As `Calibration.worked_on`."""
        blocks, reached, last = self.machine.blocks, [0], [""]

        def gather(number: int) -> None:
            passed = number - reached[0] if number >= reached[0] else number
            self._spend(
                passed * (self._windows(trial) * self._prices["block passed"] + self._upload_s / len(blocks))
            )
            self._gather(trial, blocks[number])
            reached[0] = number + 1

        def piece(layer: Layer) -> None:
            hessian, size = _hessian(layer)
            if hessian not in self._held and (in_crew() or hessian != last[0]):
                self._read(size)
                self._hold(hessian, size)
            last[0] = hessian
            work(layer)

        if in_crew():
            if "Hessians" not in self.machine.files:
                list(shared(lambda number: ["Hessians", number], range(len(blocks)), gather, self._later))
            self.machine.files.add("Hessians")
            order = sorted(
                layers, key=lambda each: (_hessian(each)[0] not in self._held, -each.rows * each.columns)
            )
            list(shared(name, order, piece, self._later))
        elif "Hessians" in self.machine.files:
            list(map(piece, layers))
        else:
            for block in blocks:
                self._gather(trial, block)
                list(map(work, (layer for layer in block if layer in layers)))
            self.machine.files.add("Hessians")
        self._flush()

    def _quantize(self, trial: Trial) -> None:
        self._once(trial.untuned.trial_id, lambda: self._round(trial))
        if trial.method.tune:
            self._once(trial.trial_id, lambda: self._tune(trial))

    def _round(self, trial: Trial) -> None:
        found, files, own = self.machine.candidate(trial), self.machine.files, set[Layer]()
        each_bytes = 1e6 * found.size_mb / sum(layer.rows * layer.columns for layer in found.tensors)

        def upload_s(layer: Layer) -> float:
            return self.machine.streamed * 2 * layer.rows * layer.columns / HOST_BYTES_PER_S

        def work(layer: Layer) -> None:
            size = each_bytes * layer.rows * layer.columns
            self._spend(self._prices[f"round:{kind_of(layer)}"] + upload_s(layer) + size / HOST_BYTES_PER_S)
            self._later(functools.partial(self.machine.write, size, (layer, found.tensors[layer])))
            own.add(layer)

        if trial.method.fold_scales or trial.method.method == "awq":
            self._pieces("sites", [self._prices["sites"] + self._upload_s])
            self._table("fold", trial)
        self._allocate(trial)
        missing = [layer for layer, name in found.tensors.items() if (layer, name) not in files]
        if missing:
            self._through(trial, lambda layer: [layer.name, found.tensors[layer]], missing, work)
        for layer in found.tensors.keys() - own:
            self._read(each_bytes * layer.rows * layer.columns)
            self._spend(2 * self._prices[f"store:{kind_of(layer)}"] + upload_s(layer))

    def _tune(self, trial: Trial) -> None:
        prices, name, batch, steps = self._prices, trial.trial_id, trial.method.tune_batch, trial.method.tune
        step, windows = 0, steps * batch
        held_out = self._windows(trial) // 8 * (trial.eval.window or 0) // TUNED_TOKENS
        count, size = _PORTIONS if in_crew() else 1, 4 * self.machine.candidate(trial).tuned_numbers
        predicting = (held_out + windows) * prices["sensitivity"] / 3 / count + self._upload_s
        self._pieces(
            "teacher",
            [predicting] * count,
            2 * (held_out + windows) * TUNED_TOKENS * self.machine.hidden / count,
        )
        self._pieces([name, "before"], [prices["held out"]] * (held_out // HELD_TOGETHER))
        gradient_s = prices["gradient"] + self.machine.streamed * prices["held out"]  # its blocks run again

        def moved(size: float, value: int) -> int:
            self._spend(size / HOST_BYTES_PER_S + size / COPY_BYTES_PER_S)
            return value

        while step < steps:
            if found := last_mark([name, later] for later in range(step + 1, steps + 1)):
                step = moved(3 * size, found)
                continue
            self._pieces([name, "step", step], [gradient_s] * batch, size)
            self._spend(prices["adam"])
            step += 1
            if step % MARKED_STEPS == 0 or step == steps:
                leave_mark([name, step], functools.partial(moved, 3 * size, step), [])
        self._pieces([name, "after"], [prices["held out"]] * (held_out // HELD_TOGETHER))
        stored = 1e6 * self.machine.candidate(trial).size_mb
        self._spend(prices["tuned weights"] + 3 * stored / HOST_BYTES_PER_S + self._upload_s)
