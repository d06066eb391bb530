"""Scores on the tasks of lm-evaluation-harness."""

import contextlib
import copy
import functools
import json
import logging
import math
import os
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from quant.config.hardware import writable_cache
from quant.config.measurement import TaskScore
from quant.config.trial import canonical_json, digest
from quant.data.conversations import dated_template
from quant.data.tasks import harness_version, read_task
from quant.errors import InputError, suggest
from quant.models.checkpoint import file_hash
from quant.models.head import float32_logits
from quant.models.streaming import device_of

_SEED = 1234  # the harness's own, so that its few-shot examples are those of its command line
_BATCH = 8
_BOOTSTRAPS = 1000


@functools.lru_cache(4)
def _manager(with_named_tasks: bool, metadata: str = "{}") -> Any:
    """Indexing the harness's own tasks takes seconds, so it is done once for a model, and only if one is named."""
    from lm_eval.tasks import TaskManager

    return TaskManager(include_defaults=with_named_tasks, metadata=json.loads(metadata))


@contextlib.contextmanager
def _lent(tokenizer: Any) -> Iterator[None]:
    """A task that asks for the model's tokenizer gets this one. By itself, it would trust the model's own code."""
    from transformers import AutoTokenizer

    load = AutoTokenizer.from_pretrained

    def lend(pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
        if tokenizer is not None and pretrained_model_name_or_path == tokenizer.name_or_path:
            return copy.deepcopy(tokenizer)
        return load(pretrained_model_name_or_path, *args, **options)

    with patch.object(AutoTokenizer, "from_pretrained", lend):
        yield


def load_tasks(
    tasks: Sequence[str], tokenizer: Any = None, metadata: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Builds the tasks and reads their data. Raises `InputError` for one that cannot be run.

    Long-context tasks size their prompts with the tokenizer that their metadata names as `pretrained`.
    """
    harness_version()
    import datasets

    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    named = [task for task in tasks if not Path(task).is_absolute()]
    ours, metadata = {} if tokenizer is None else {"pretrained": tokenizer.name_or_path}, dict(metadata or {})
    manager = _manager(bool(named), canonical_json(ours | metadata))
    if unknown := next((name for name in named if name not in manager.all_tasks), None):
        hint = suggest(unknown, manager.all_tasks)
        hint = hint if hint.startswith("did") else "`lm-eval ls tasks` lists them"
        raise InputError(f"eval.tasks: lm-evaluation-harness has no task {unknown!r}; {hint}")
    loaded: dict[str, Any] = {"tasks": {}, "groups": {}}
    for task in tasks:
        try:
            # `datasets` would otherwise report each load of a local file to its makers.
            with patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False), _lent(tokenizer):
                if task in named:
                    found = manager.load([task])
                else:
                    config = _local(Path(task))
                    config["metadata"] = ours | (config.get("metadata") or {}) | metadata
                    found = _manager(False).load([config])
        except Exception as error:  # a task runs templates and code of its own
            cause = " ".join(str(error).split())[:400]
            raise InputError(f"eval.tasks: cannot load {task}: {type(error).__name__}: {cause}") from error
        if twice := loaded["tasks"].keys() & found["tasks"].keys():
            raise InputError(f"eval.tasks: two entries hold the task {min(twice)}")
        loaded = {kind: own | found.get(kind, {}) for kind, own in loaded.items()}
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False):
            raise InputError(
                f"eval.tasks: {name} runs the code that a model writes, which quantsweep never does"
            )
        task.set_config(key="num_fewshot", value=task.get_config("num_fewshot") or 0)
        task.set_fewshot_seed(seed=_SEED)
    return loaded


def _local(path: Path) -> dict[str, Any]:
    from lm_eval.tasks._yaml_loader import load_yaml

    task = read_task(path)
    config = load_yaml(path) | task.locations
    if "custom_dataset" not in config:  # `datasets` knows a file by its date, and we know it by its content
        folder = writable_cache("tasks") / digest([file_hash(file) for file in task.files])
        config["dataset_kwargs"] = config["dataset_kwargs"] | {"cache_dir": str(folder)}
    return config


@torch.no_grad()
def score_tasks(
    model: Any,
    tokenizer: Any,
    tasks: Sequence[str],
    limit: int | None,
    chat_template: bool = False,
    metadata: Mapping[str, Any] | None = None,
) -> list[TaskScore]:
    """Runs the tasks on a copy of a model, with float32 logits. Every trial gets the same examples."""
    from lm_eval.evaluator import evaluate
    from lm_eval.models.huggingface import HFLM

    random.seed(0)
    np.random.seed(_SEED)
    loaded, tokenizer = load_tasks(tasks, tokenizer, metadata), copy.deepcopy(tokenizer)
    if chat_template:
        tokenizer.chat_template = dated_template(tokenizer)
    rolling = any(task.OUTPUT_TYPE == "loglikelihood_rolling" for task in loaded["tasks"].values())
    # The harness ties the head to the embeddings again, which would undo the quantization of either.
    with patch.object(model, "tie_weights", lambda: None):
        wrapped = HFLM(model, "causal", tokenizer=tokenizer, batch_size=1 if rolling else _BATCH)
    wrapped._device = device_of(model)
    with float32_logits(model), patch.dict(os.environ, DISABLE_MULTIPROC="1"):
        found = evaluate(
            wrapped,
            loaded,
            limit=limit,
            bootstrap_iters=_BOOTSTRAPS,
            log_samples=False,
            apply_chat_template=chat_template,
            fewshot_as_multiturn=chat_template,
        )
    scores = []
    for task, metrics in found["results"].items():
        for key, value in metrics.items():
            metric, _, filter = key.partition(",")
            not_asked = metric.isdigit() and value == -1  # RULER's figure for a length that it did not run
            if filter and not metric.endswith("_stderr") and not not_asked:
                scores.append(
                    TaskScore(
                        task=task,
                        metric=metric if filter == "none" else key,
                        value=_finite(value),
                        stderr=_finite(metrics.get(f"{metric}_stderr,{filter}")),
                        samples=metrics.get("sample_len"),
                        higher_is_better=found["higher_is_better"].get(task, {}).get(metric),
                    )
                )
    return scores


def _finite(value: object) -> float | None:
    """The harness gives `N/A` for what it cannot work out."""
    return float(value) if isinstance(value, int | float | np.number) and math.isfinite(value) else None
