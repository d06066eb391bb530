"""The columns of a stored row. Columns are only ever added, and their types never change."""

import pyarrow as pa
import pyarrow.parquet as pq

# Raise it with every added column, and keep a fixture of each version in tests/orchestrator/store/.
FORMAT_VERSION = 3
FORMAT_KEY = "quantsweep_format"

# Rows of these statuses hold scores.
MEASURED = ("ok", "collapsed")

TABLE_COLUMNS = (
    "accuracy",
    "bits",
    "clip",
    "dataset",
    "method",
    "model",
    "params",
    "peak_mem_alloc_mb",
    "peak_mem_reserv_mb",
    "perplexity",
    "time_ms",
    "wer",
)
COST_COLUMNS = ("peak_mem_reserv_mb", "peak_mem_alloc_mb", "time_ms")
BULKY_COLUMNS = (
    "settings",
    "window_nll",
    "window_kl",
    "clip_errors",
    "clip_words",
    "layer_errors",
    "position_kl",
    "layer_types",
    "changed_replies",
)

_TEXT, _INT, _REAL = pa.string(), pa.int64(), pa.float64()
_LAYER = pa.struct([("name", _TEXT), ("bits", pa.int8()), ("function", _TEXT), ("error", pa.float32())])
_KIND = pa.struct([("kind", _TEXT), ("kl", _REAL), ("stderr", _REAL), ("tokens", _INT)])
_TASK = pa.struct(
    [
        ("task", _TEXT),
        ("metric", _TEXT),
        ("value", _REAL),
        ("stderr", _REAL),
        ("samples", _INT),
        ("higher_is_better", pa.bool_()),
    ]
)
_COUNTS = (
    *("token_limit", "prompts", "identical", "agreeing", "looping", "endless", "mended", "cut"),
    *("original_cut", "original_looping", "calls", "same_calls"),
)
_ANSWERS = pa.struct([("source", _TEXT), *((name, _INT) for name in _COUNTS)])
_REPLY = pa.struct([(name, _TEXT) for name in ("verdict", "prompt", "original", "reply")])

SCHEMA = pa.schema(
    [
        # The twelve columns of the tables.
        ("accuracy", _REAL),
        ("bits", _INT),
        ("clip", _REAL),
        ("dataset", _TEXT),
        ("method", _TEXT),
        ("model", _TEXT),
        ("params", _TEXT),
        ("peak_mem_alloc_mb", _REAL),
        ("peak_mem_reserv_mb", _REAL),
        ("perplexity", _REAL),
        ("time_ms", _REAL),
        ("wer", _REAL),
        # Which row this is.
        ("run_id", _TEXT),
        ("sweep", _TEXT),
        ("trial_id", _TEXT),
        ("trial_key", _TEXT),
        ("reused_from", _TEXT),  # the run that measured it, where this row repeats it under a new label
        ("imported_from", _TEXT),  # the file's name, for a row that we did not measure
        ("created_at", pa.timestamp("us", tz="UTC")),
        ("status", _TEXT),
        ("error", _TEXT),  # why it collapsed, failed, was skipped or was pruned
        ("attempts", _INT),
        # What was asked for.
        ("function", _TEXT),
        ("group_size", _INT),
        ("calibration", _TEXT),
        ("protocol", _TEXT),  # JSON
        ("window", _INT),
        ("dtype", _TEXT),
        ("seed", _INT),
        # Size and quality.
        ("bits_per_weight", _REAL),
        ("model_size_mb", _REAL),
        ("quantized_fraction", _REAL),
        ("kl_divergence", _REAL),
        ("top1_agreement", _REAL),
        ("perplexity_delta", _REAL),
        ("perplexity_delta_stderr", _REAL),
        ("eval_tokens", _INT),
        ("eval_samples", _INT),
        # Time.
        ("prefill_ms", _REAL),
        ("time_ms_iqr", _REAL),
        ("yardstick_ms", _REAL),  # a fixed piece of Python, timed between the steps: how fast the host was
        ("quantize_s", _REAL),
        ("eval_s", _REAL),
        ("trial_s", _REAL),  # the whole task, on the worker's clock
        ("shared_timing", pa.bool_()),  # other workers may have used the device during the probe
        ("cuda_graphs", pa.bool_()),
        # Where and with what.
        ("compute_dtype", _TEXT),
        ("kernel", _TEXT),
        ("device", _TEXT),
        ("device_name", _TEXT),
        ("threads", _INT),
        ("node", _TEXT),
        ("gpu_id", _TEXT),
        ("model_fingerprint", _TEXT),
        ("dataset_fingerprint", _TEXT),
        ("calibration_fingerprint", _TEXT),
        ("torch_version", _TEXT),
        ("transformers_version", _TEXT),
        ("torchao_version", _TEXT),
        ("quantsweep_version", _TEXT),
        ("evidence", _TEXT),  # JSON: what a search knew when it dropped this trial
        # Bulky.
        ("settings", _TEXT),  # JSON of `quant.config.trial.Trial`
        ("window_nll", pa.list_(_REAL)),
        ("window_kl", pa.list_(_REAL)),
        ("clip_errors", pa.list_(pa.int32())),
        ("clip_words", pa.list_(pa.int32())),
        ("layer_errors", pa.list_(_LAYER)),
        # Added in format 2.
        ("notes", _TEXT),  # where the trial did something other than what was asked
        ("logits_dtype", _TEXT),  # null in format 1, whose logits had the type that the model computed in
        ("kl_noise", _REAL),
        ("streamed", pa.bool_()),
        ("load_s", _REAL),
        ("reference_s", _REAL),
        ("calibration_s", _REAL),  # a part of quantize_s
        ("tune_s", _REAL),  # a part of quantize_s
        ("probe_s", _REAL),
        ("file_size_mb", _REAL),
        ("original_size_mb", _REAL),
        ("runs_on", pa.list_(_TEXT)),
        ("kl_p99", _REAL),
        ("position_kl", pa.list_(_REAL)),
        ("layer_types", pa.list_(_TEXT)),
        ("task_scores", pa.list_(_TASK)),
        # Added in format 3.
        ("kl_by_kind", pa.list_(_KIND)),
        ("answer_agreement", _REAL),
        ("answer_loops", _REAL),
        ("tool_call_agreement", _REAL),
        ("answer_agreement_interval", pa.list_(_REAL)),
        ("answer_loops_interval", pa.list_(_REAL)),
        ("tool_call_agreement_interval", pa.list_(_REAL)),
        ("answer_counts", _ANSWERS),
        ("changed_replies", pa.list_(_REPLY)),
    ],
    metadata={FORMAT_KEY: str(FORMAT_VERSION)},
)
LIGHT_COLUMNS = [name for name in SCHEMA.names if name not in BULKY_COLUMNS]
_FILTERED = ["run_id", "sweep", "model", "dataset", "method", "params", "bits", "status", "created_at"]


def as_parquet(table: pa.Table) -> bytes:
    """The content of a file of rows."""
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, write_statistics=_FILTERED, write_page_checksum=True)
    return sink.getvalue().to_pybytes()
