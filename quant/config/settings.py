"""Frozen settings of a model, a dataset and an evaluation. Imports no torch."""

import json
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Dtype = Literal["float32", "bfloat16", "float16"]
Kind = Literal["text", "speech"]
Kernel = Literal["auto", "plain", "triton"]

DTYPE_BITS: dict[str, int] = {"float32": 32, "bfloat16": 16, "float16": 16}


class Frozen(BaseModel):
    """Immutable settings that refuse unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    def changed(self) -> dict[str, Any]:
        """The fields that are off their defaults. Hashing only these keeps ids stable as fields are added."""
        return self.model_dump(mode="json", exclude_defaults=True)


class ModelConfig(Frozen):
    """Where a model comes from."""

    name: str
    """Its label in rows and reports."""
    path: str
    """A Hub id, or an absolute folder."""
    revision: str | None = None
    dtype: Dtype | None = None
    """None is float32 on the CPU. On CUDA it is the 16-bit type that config.json names, or else bfloat16."""
    trust_remote_code: bool = False
    gguf_template: str | None = None
    """An unquantized GGUF file of it, whose metadata its GGUF files keep: a path, or owner/repository/file.gguf."""


class DataSource(Frozen):
    """Where text or speech comes from."""

    path: str
    """A preset, a Hub id, or an absolute file or folder."""
    config: str | None = None
    split: str | None = None
    """None is the test split; for calibration, the validation split."""
    column: str | None = None
    """The column of the text, chats or transcript. None finds the usual one."""
    revision: str | None = None


class DatasetConfig(DataSource):
    """The data that is scored."""

    name: str
    """Its label in rows and reports."""
    hold_out: bool = False
    """Keeps a fifth of it from being scored, to calibrate and search on. It is set where a spec has no other data."""
    blend: bool = False
    """Takes half of what is scored, calibrated on and searched on from `mixed`, which the model writes itself."""


class DatasetStart(DatasetConfig):
    """A dataset of which only the start is read. A plan makes it, so that a stored trial reads the same again."""

    max_tokens: int
    """The spec's `eval.max_tokens`."""


class CalibrationConfig(DataSource):
    """The data that calibrated methods and searches look at. It is never scored."""

    path: str | None = None  # type: ignore[assignment]
    """None takes the scored dataset's own: its validation split, another `split` of it, or a part that is held out."""
    windows: int = Field(default=16, ge=1, le=4096)
    """How many windows (for speech, clips) are taken, evenly spaced. Chats are taken up to as many tokens.

    Unless it is given, it grows to as many as 32 for a model whose layers are wide for the window.
    """


class EvalConfig(Frozen):
    """The protocol of the measurements."""

    window: int | None = Field(default=None, ge=2)
    """Tokens per window. None is 2048, or the model's limit if that is less."""
    max_tokens: int | None = Field(default=None, ge=2)
    """Keeps the first whole windows, or conversations, that fit."""
    bos: Literal["default", "window"] = "default"
    """`window` starts every window with the BOS token."""
    score: Literal["assistant", "all"] = "assistant"
    """Chats: whose tokens are scored."""
    max_samples: int | None = Field(default=None, ge=1)
    """Speech and chats: keeps the first clips or conversations."""
    language: str = "en"
    """Speech: the language that is spoken."""
    tasks: tuple[str, ...] = ()
    """Tasks of lm-evaluation-harness, by name or by the absolute path of their YAML file."""
    task_limit: int | None = Field(default=None, ge=1)
    """Keeps the first examples of each task."""
    kernel: Kernel = "auto"
    """What multiplies by packed weights. `plain` always restores them first; `triton` is for CUDA."""
    cuda_graphs: bool = False
    """Time the decoding step under a CUDA graph."""
    task_chat_template: bool = False
    """Puts the tasks' prompts through the model's chat template, with each example as a turn."""
    task_metadata: dict[str, str | bool | int | float | list[int | str]] | None = None
    """The harness's `--metadata`, such as `{max_seq_lengths: [4096, 8192]}` for RULER."""
    answers: int | None = Field(default=None, ge=1, le=4096)
    """The original and each quantized model reply to so many held-out prompts, and the replies are compared."""
    answer_tokens: int = Field(default=256, ge=16, le=32768)
    """A reply is cut off after so many tokens."""

    @model_validator(mode="after")
    def _has_tasks(self) -> Self:
        if (self.task_chat_template or self.task_metadata) and not self.tasks:
            raise ValueError("task_chat_template and task_metadata are for `tasks`, and there are none")
        return self

    def __hash__(self) -> int:
        return hash(json.dumps(self.changed(), sort_keys=True))


class LayerSelection(Frozen):
    """Glob patterns over layer names."""

    include: tuple[str, ...] = ()
    """Empty is every projection but the head and routers. Those are taken only by their own name."""
    skip: tuple[str, ...] = ()
