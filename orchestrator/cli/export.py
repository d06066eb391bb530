"""`quantsweep export`."""

import shlex
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from orchestrator.cli.common import DEFAULT_RESULTS, Results
from orchestrator.methods import BASE
from orchestrator.text import describe_row
from quant.errors import InputError
from quant.targets.registry import CONTAINERS, DEFAULT_CONTAINER

if TYPE_CHECKING:
    from quant.config.trial import Trial
    from quant.data import Data

_SAME_SETTING = ("model_fingerprint", "dataset_fingerprint", "protocol", "dtype", "device_name")
_FORMATS = " ".join(f"{name}: for {container.purpose}." for name, container in CONTAINERS.items())

DistinctName = Annotated[
    bool,
    typer.Option(
        "--distinct-name",
        help="Name a GGUF file by its bits and type, as the Hub, llama-server -hf and Ollama expect.",
    ),
]


def export(
    trial_id: Annotated[
        str,
        typer.Argument(metavar="TRIAL_ID", help="As `quantsweep best` prints it, or its first characters."),
    ],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    format: Annotated[
        Literal[*CONTAINERS] | None,  # type: ignore[valid-type]
        typer.Option(
            metavar="NAME",
            help=f"{_FORMATS} Default: the method's own format, and otherwise {DEFAULT_CONTAINER}.",
        ),
    ] = None,
    device: Annotated[
        Literal["cpu", "cuda"] | None, typer.Option(help="Where to quantize. Default: the row's device.")
    ] = None,
    results: Results = DEFAULT_RESULTS,
    trust_remote_code: Annotated[
        bool,
        typer.Option(
            "--trust-remote-code", help="Run the model's own code, even if it has not run here before."
        ),
    ] = False,
    distinct_name: DistinctName = False,
    address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="Fetch the weights that were scored from this Ray cluster's nodes."
        ),
    ] = None,
) -> None:
    """Save a row's quantized model, with its tokenizer and a card of its measurements."""
    from orchestrator.cluster.transfer import with_caches_of

    row, folder = _measured_row(results, trial_id), folder.expanduser()
    with with_caches_of(address or "local"):  # RAY_ADDRESS may name a cluster that has gone since
        chosen = export_row(
            results, row, folder, format, device, trust_remote_code, distinct_name=distinct_name
        )
    size = sum(path.stat().st_size for path in folder.rglob("*"))
    print(f"Wrote {folder}: {chosen}, {size / 1e6:,.1f} MB. Its README.md says how to load it.")
    print(f"It was read back, but not run. To run it: {shlex.join(['quantsweep', 'verify', _plain(folder)])}")


def _plain(folder: Path) -> str:
    return f"./{folder}" if str(folder).startswith("-") else str(folder)


def export_row(
    results: Results,
    row: dict[str, Any],
    folder: Path,
    format: str | None,
    device: str | None,
    trust_remote_code: bool,
    predicting: bool = True,
    distinct_name: bool = False,
) -> str:
    """Writes a row's model into the folder, and returns the format."""
    from orchestrator.cli.stored_trial import stored_trial, with_own_trust
    from orchestrator.store.logits import has_rounded_logits
    from quant.config.catalog import method_info

    trial = stored_trial(row)
    if trial.method.path:
        raise InputError(
            f"trial {row['trial_id']} scored a checkpoint that was quantized elsewhere, so there is nothing to "
            f"export; ship {trial.method.path} itself"
        )
    trial = with_own_trust(_unchanged(trial), trust_remote_code)
    chosen = format or method_info(trial.method.method).export_format
    if has_rounded_logits(row):
        print(
            "warning: this row's scores come from logits that an earlier release rounded to 16 bits, so the "
            "model may be better than its card says; run the sweep again for the right scores",
            file=sys.stderr,
        )
    print(f"Exporting {describe_row(row)}", file=sys.stderr)

    from quant.models.loading import silence_libraries

    silence_libraries()
    from quant.export.trial import export_trial

    where = device or trial.device
    if warning := export_trial(
        trial,
        row,
        _base_row(results, row),
        partial(_calibration, results, trial),
        folder,
        chosen,
        where,
        predicting,
        distinct_name,
    ):
        print(f"warning: {warning}", file=sys.stderr)
    return chosen


def _measured_row(results: str, prefix: str) -> dict[str, Any]:
    """Returns the newest `ok` row of the one trial whose id starts with the prefix."""
    import pyarrow.compute as pc

    from orchestrator.store import read_rows
    from orchestrator.store.order import turn_of

    prefix = prefix.strip().lower()
    wanted = pc.starts_with(pc.field("trial_id"), prefix)
    found = read_rows(results, ["trial_id"], wanted)["trial_id"].unique().to_pylist() if prefix else []
    if not found:
        raise InputError(f"{results} holds no trial {prefix[:80]!r}; `quantsweep best` prints the ids")
    if len(found) > 1:
        raise InputError(
            f"{len(found)} trials start with {prefix!r}, such as {' and '.join(sorted(found)[:2])}"
        )
    rows = sorted(read_rows(results, filter=wanted).to_pylist(), key=turn_of, reverse=True)
    row = next((row for row in rows if row["status"] == "ok"), rows[0])
    if row["settings"] is None or row["imported_from"]:
        raise InputError(
            f"trial {found[0]} was imported from a table, which does not say how to make its model"
        )
    if row["status"] != "ok":
        raise InputError(f"trial {found[0]} has no working model: it is {row['status']} ({row['error']})")
    if row["method"] == BASE:
        raise InputError(f"trial {found[0]} is the unquantized model")
    return row


def _base_row(results: str, row: dict[str, Any]) -> dict[str, Any] | None:
    import pyarrow.compute as pc

    from orchestrator.store import read_rows
    from orchestrator.store.logits import ROUNDED_LOGITS, has_rounded_logits
    from orchestrator.store.order import turn_of

    wanted = (pc.field("method") == BASE) & (pc.field("status") == "ok")
    wanted &= ROUNDED_LOGITS if has_rounded_logits(row) else ~ROUNDED_LOGITS
    for column in _SAME_SETTING:
        wanted &= pc.field(column) == row[column]
    return max(read_rows(results, filter=wanted).to_pylist(), key=turn_of, default=None)


def _unchanged(trial: "Trial") -> "Trial":
    """Refuses a local model or a method that has changed. A Hub model is fetched at the commit that was measured.

    A trial whose scores and size did not depend on the chat template is exported with today's.
    """
    from quant.config.catalog import method_info
    from quant.models.checkpoint import template_fingerprint
    from quant.models.inputs import has_other_card, holds_template
    from quant.models.sources import ChangedError, fetch_model

    model = trial.model.model_copy(update={"chat_template": None})
    try:
        template = template_fingerprint(fetch_model(model, weights=False))
    except ChangedError:
        where = f"{model.path} or in its base" if model.base else model.path
        raise _changed(f"the weights, configuration or tokenizer in {where} have") from None
    if (holds_template(trial) or "chat_template" in trial.inputs) and trial.model.chat_template != template:
        raise _changed(f"the chat template of {model.name} has")
    if has_other_card(trial):
        raise _changed(f"the front matter in the README.md of {model.name}, or its folder's name, has")
    info = method_info(trial.method.method)
    if trial.method_version not in (info.version, *info.earlier_versions):
        raise _changed(f"the method {trial.method.method} has")
    return trial.model_copy(update={"model": model.model_copy(update={"chat_template": template})})


def _calibration(results: Results, trial: "Trial") -> "Data | None":
    from orchestrator.store.texts import read_text
    from quant.data import MixedData, load_calibration, load_data
    from quant.data.identity import fingerprint_for, text_key

    if trial.calibration is None:
        return None
    data = load_calibration(
        trial.dataset, trial.calibration, load_data(trial.dataset, trial.eval.max_samples)
    )
    if fingerprint_for(data, trial.model, trial.seed) != trial.calibration_fingerprint:
        raise _changed("the calibration data has")
    if isinstance(data, MixedData):
        key = text_key(trial, data.calibrated(trial.calibration.windows, trial.eval.window or 0))
        if (tokens := read_text(results, key)) is not None:  # otherwise the model writes them again
            return replace(data, written={key: tokens})
    return data


def _changed(what: str) -> InputError:
    return InputError(
        f"{what} changed since this row was measured; run the sweep again and export its new row"
    )
