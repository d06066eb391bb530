"""Times a prompt and cached decoding steps at batch size 1, and measures the memory that they take."""

import inspect
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quant.config.measurement import Measurement
from quant.errors import UnsupportedError
from quant.metrics.memory import watch_peaks
from quant.models.sampling import CACHE_NAMES
from quant.models.streaming import device_of

PROMPT_TOKENS, STEPS = 128, 32
_WARM_UP_STEPS = 3


def probe_lengths(limit: int | None) -> tuple[int, int]:
    """Returns the numbers of prompt tokens and of steps, both reduced in proportion to fit a model's positions."""
    total = min(PROMPT_TOKENS + STEPS, limit or PROMPT_TOKENS + STEPS)
    steps = max(1, total * STEPS // (PROMPT_TOKENS + STEPS))
    return total - steps, steps


class _NoGraphError(Exception):
    """A CUDA graph cannot hold this model's decoding step, for the reason given."""


class Decoder:
    """Greedy decoding of one sequence with the model's own cache."""

    def __init__(self, model: Any, prompt: Tensor, audio: Tensor | None = None) -> None:
        self.model, self.prompt, self.audio = model, prompt, audio
        self.token = prompt
        self.state: dict[str, Any] = {}

    def prefill(self) -> None:
        self.token = self.prompt
        self.state = {} if self.audio is None else {"encoder_outputs": self.model.get_encoder()(self.audio)}
        self.step()

    def prepare_steps(self) -> None:
        """Does the work between the prompt and the steps that is timed as part of neither."""

    def step(self) -> None:
        name = "input_ids" if self.audio is None else "decoder_input_ids"
        output = self.model(**{name: self.token}, **self.state, use_cache=True)
        caches = {key: value for key, value in output.items() if key in CACHE_NAMES}
        token = output.logits[:, -1:].argmax(dim=-1)
        self.state |= caches
        self.token = token if caches else torch.cat([self.token, token], dim=1)


class GraphDecoder(Decoder):
    """Greedy decoding with a cache of fixed size, where each step is replayed from a CUDA graph."""

    def __init__(self, model: Any, prompt: Tensor, steps: int) -> None:
        from transformers import StaticCache

        if any(hasattr(module, "experts") for module in model.modules()):
            raise _NoGraphError("the host chooses which of its experts run")
        super().__init__(model, prompt)
        self.cache = StaticCache(config=model.config, max_cache_len=prompt.shape[1] + steps)
        accepted = inspect.signature(model.forward).parameters
        self.state = {"cache" if "cache" in accepted else "past_key_values": self.cache, "use_cache": True}
        self.token = prompt[:, :1].clone()
        self.position = torch.zeros_like(self.token)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.warm = False

    def prefill(self) -> None:
        self.cache.reset()
        logits = self.model(input_ids=self.prompt, **self.state).logits
        self.token.copy_(logits[:, -1:].argmax(dim=-1))
        self.position.fill_(self.prompt.shape[1])

    def prepare_steps(self) -> None:
        """Captures the graph after the warm-up, which runs eagerly since nothing may compile or load in a capture."""
        if self.warm and self.graph is None:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                # This raises an error in place of any wait for the GPU, which would spoil the CUDA context.
                torch.cuda.set_sync_debug_mode("error")
                try:
                    self.step()
                except RuntimeError as error:
                    if "synchronizing" not in str(error):
                        raise
                    raise _NoGraphError("its decoding step waits for the GPU") from None
                finally:
                    torch.cuda.set_sync_debug_mode("default")
            self.graph = graph
        self.warm = True

    def step(self) -> None:
        if self.graph is not None:
            self.graph.replay()
            return
        logits = self.model(input_ids=self.token, position_ids=self.position, **self.state).logits
        self.token.copy_(logits[:, -1:].argmax(dim=-1))
        self.position.add_(1)


def synchronize(device: torch.device) -> None:
    """Waits until the device has done what it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def timed(action: Callable[[], object], device: torch.device) -> float:
    """Runs the action, and returns the milliseconds until the device has finished it."""
    synchronize(device)
    start = time.perf_counter()
    action()
    synchronize(device)
    return (time.perf_counter() - start) * 1000


def _yardstick() -> None:
    """Runs a fixed piece of Python, whose time shows how fast the host is at the moment."""
    for _ in range(4):
        sorted({str(number): number for number in range(200)})


@torch.inference_mode()
def probe(
    into: Measurement,
    model: Any,
    tokens: Tensor,
    limit: int | None,
    audio: Tensor | None = None,
    cuda_graphs: bool = False,
) -> None:
    """Fills in a row's time and memory. A model that a CUDA graph cannot hold is timed without one."""
    if cuda_graphs and audio is not None:
        raise UnsupportedError("speech models cannot be timed under CUDA graphs")
    device = device_of(model)
    peaks = watch_peaks(model, device)
    length, steps = probe_lengths(limit)
    prompt = tokens.flatten().repeat(length // tokens.numel() + 1)[None, :length].to(device)
    audio = None if audio is None else audio.to(device, model.dtype)
    into.cuda_graphs = cuda_graphs
    if cuda_graphs:
        try:
            _time_steps(into, GraphDecoder(model, prompt, steps), steps, device)
        except _NoGraphError as cause:
            into.cuda_graphs = False
            into.note(f"The model was timed without a CUDA graph, because {cause}.")
    if not into.cuda_graphs:
        _time_steps(into, Decoder(model, prompt, audio), steps, device)
    into.peak_mem_alloc_mb, into.peak_mem_reserv_mb = (peak / 1e6 for peak in peaks())


def _time_steps(into: Measurement, decoder: Decoder, steps: int, device: torch.device) -> None:
    for count in (min(steps, _WARM_UP_STEPS), steps):
        into.prefill_ms = timed(decoder.prefill, device)
        decoder.prepare_steps()
        times = np.array([(timed(decoder.step, device), timed(_yardstick, device)) for _ in range(count)])
    low, median, high = np.percentile(times[:, 0], [25, 50, 75]).tolist()
    into.yardstick_ms = float(np.median(times[:, 1]))
    into.time_ms, into.time_ms_iqr = median, high - low
