"""The arguments by which `run` and `plan` take a sweep: a spec's file, or flags that stand for one."""

import functools
import inspect
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from quant.errors import InputError

if TYPE_CHECKING:
    from orchestrator.spec import SweepSpec

DEFAULT_DATA = "pydoc"
TEMPLATE_HELP = "An unquantized GGUF file of the model, for an architecture that is otherwise refused."
_SPEC_SUFFIXES = (".yaml", ".yml", ".json")


def _method_names() -> list[str]:
    from orchestrator.spec.grid import method_names

    return method_names()


def _flag(*names: str, **details: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Instead of a spec", **details)


def read_sweep(
    spec: Annotated[
        Path | None,
        typer.Argument(metavar="SPEC", help="A sweep spec in YAML or JSON, as `init` writes one."),
    ] = None,
    model: Annotated[
        list[str] | None,
        _flag("--model", metavar="MODEL", help="A Hub id, a preset or a folder. May be repeated."),
    ] = None,
    method: Annotated[
        list[str] | None,
        _flag(
            "--method",
            metavar="NAME,KEY=VALUE,...",
            autocompletion=_method_names,
            help="A method with its settings, such as gptq,bits=3,4,group_size=128. May be repeated.",
        ),
    ] = None,
    bits: Annotated[
        list[str] | None, _flag("--bits", metavar="N,...", help="The widths of each method that names none.")
    ] = None,
    data: Annotated[
        list[str] | None,
        _flag(
            "--data",
            "--dataset",
            metavar="DATA",
            help=f"A file, a Hub id or a preset to score on. May be repeated. Default: {DEFAULT_DATA}.",
        ),
    ] = None,
    window: Annotated[
        int | None,
        _flag("--window", metavar="N", help="Tokens in a window. Default: 2048, or the model's limit."),
    ] = None,
    max_tokens: Annotated[
        int | None, _flag("--max-tokens", metavar="N", help="Score only the first N tokens. Default: all.")
    ] = None,
    gguf_template: Annotated[str | None, _flag("--gguf-template", metavar="FILE", help=TEMPLATE_HELP)] = None,
) -> "SweepSpec":
    """Returns the sweep of the file or of the flags. It refuses a mixture, so that no flag is ignored."""
    from orchestrator.spec import SweepSpec
    from orchestrator.spec.flags import spec_from_flags

    if spec is None:
        if not model or not method:
            raise InputError(
                "name a spec, such as the sweep.yaml that `quantsweep init` writes, or give both --model and "
                "--method, as in --model HuggingFaceTB/SmolLM2-135M --method woq,bits=4,8"
            )
        data = data or [DEFAULT_DATA]
        return spec_from_flags(
            model, data, method, bits or (), gguf_template, window=window, max_tokens=max_tokens
        )
    if spec.suffix.lower() not in _SPEC_SUFFIXES and (os.path.isdir(spec) or not os.path.exists(spec)):
        raise InputError(
            f"cannot read the spec {spec}: there is no such file; "
            f"if it is a model, write --model {shlex.quote(str(spec))} and name a --method"
        )
    flags = {
        "--model": model,
        "--method": method,
        "--bits": bits,
        "--data": data,
        "--gguf-template": gguf_template,
    }
    given = [flag for flag, values in flags.items() if values]
    given += [
        flag for flag, value in [("--window", window), ("--max-tokens", max_tokens)] if value is not None
    ]
    if given:
        raise InputError(
            f"the spec {spec} does not go with {', '.join(given)}; "
            "edit the spec, or pick some of its trials with --only"
        )
    return SweepSpec.from_file(spec)


def takes_sweep(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the arguments of `read_sweep` in place of its first, which gets the sweep that they name."""
    shared, (_, *own) = (inspect.signature(each).parameters.values() for each in (read_sweep, command))

    @functools.wraps(command)
    def with_sweep(**given: Any) -> None:
        command(read_sweep(*(given.pop(each.name) for each in shared)), **given)

    with_sweep.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    with_sweep.__annotations__ = {each.name: each.annotation for each in (*own, *shared)}
    return with_sweep
