"""`schedule add`, `list` and `remove`."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from orchestrator.cli.common import DEFAULT_RESULTS, Address, Json, Results, Spec, Wait, Workers, print_json
from quant.errors import InputError

app = typer.Typer(
    no_args_is_help=True, help="Run `nightly` from cron, a systemd timer or a Kubernetes CronJob."
)

CrontabFile = Annotated[
    Path | None, typer.Option("--crontab", metavar="FILE", help="Use this file instead of your crontab.")
]


@app.command()
def add(
    spec: Spec,
    at: Annotated[str, typer.Option(metavar="WHEN", help="A time of day, or five cron fields.")] = "02:00",
    results: Results = DEFAULT_RESULTS,
    name: Annotated[str | None, typer.Option(help="Default: the sweep's name.")] = None,
    env_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="NAME='value' lines, read at each start: tokens, the webhook."),
    ] = None,
    address: Address = None,
    workers: Workers = None,
    wait: Wait = False,
    show: Annotated[
        Literal["cron", "systemd", "kubernetes"] | None,
        typer.Option("--print", help="Print this instead of changing the crontab."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="With --print: write the files here.")
    ] = None,
    image: Annotated[
        str, typer.Option(help="Kubernetes: an image that has quantsweep.")
    ] = "quantsweep:latest",
    claim: Annotated[
        str, typer.Option(help="Kubernetes: the volume claim with the spec and results.")
    ] = "quantsweep",
    time_zone: Annotated[
        str | None,
        typer.Option(metavar="ZONE", help="Kubernetes: the zone of --at. Default: this machine's."),
    ] = None,
    gpus: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="N", help="Kubernetes: the pod's GPUs. Default: 1 if its spec needs CUDA."
        ),
    ] = None,
    crontab: CrontabFile = None,
) -> None:
    """Schedule a sweep. Adding it again changes its time and options."""
    from orchestrator.nightly import cron, kubernetes, units
    from orchestrator.nightly.schedule import Schedule, carried_environment, parse_when
    from orchestrator.nightly.webhook import URL_VARIABLE
    from orchestrator.spec import SweepSpec
    from orchestrator.store.files import replace_file, safe_name
    from orchestrator.store.location import locate
    from orchestrator.store.nightly_state import scheduled_log

    when, sweep = parse_when(at), SweepSpec.from_file(spec)
    if env_file and not env_file.is_file():
        raise InputError(f"--env-file {env_file} is not a file")
    if out and not show:
        raise InputError("--out goes with --print")
    if (time_zone or gpus is not None) and show != "kubernetes":
        raise InputError("--time-zone and --gpus go with --print kubernetes")
    name, place = safe_name(name or sweep.name), locate(results).resolved()
    in_a_bucket = isinstance(place, str)
    schedule = Schedule(
        name=name,
        when=when,
        spec=spec.parent.resolve() / spec.name,  # a link's relative paths start where the link is
        results=place,
        log=scheduled_log(results, name),
        timeout=sweep.resources.night_timeout,
        address=address,
        options=[*(["--workers", str(workers)] if workers else []), *(["--wait"] if wait else [])],
        env_file=env_file and env_file.absolute(),
        environment=carried_environment(in_a_bucket),
    )
    if show is None:
        verb = "Rescheduled" if cron.Crontab(crontab).add(schedule) else "Scheduled"
        print(f"{verb} {schedule.name} at '{when}'. Its log: {schedule.log}")
    else:
        if gpus is None:
            gpus = int(not address and (sweep.resources.device == "cuda" or bool(sweep.resources.gpus)))
        files = {
            "cron": lambda: {f"{schedule.name}.cron": cron.cron_line(schedule) + "\n"},
            "systemd": lambda: units.systemd_units(schedule),
            "kubernetes": lambda: kubernetes.cronjob(
                schedule, kubernetes.Pod(image, claim, time_zone or kubernetes.own_time_zone(), gpus)
            ),
        }[show]()
        if out:
            for file, text in files.items():
                replace_file(out / file, text.encode())
                print(out / file)
        else:
            print(
                "\n".join(f"# {file}\n{text}" if len(files) > 1 else text for file, text in files.items()),
                end="",
            )
    if show == "kubernetes":
        mount = kubernetes.mount_point(schedule)
        sources = [source and source.path for source in (*sweep.models, *sweep.datasets, sweep.calibration)]
        for path in (Path(source) for source in sources if source and os.path.isabs(source)):
            if not path.is_relative_to(mount):
                typer.echo(f"warning: {path} is outside {mount}, so mount it in the pod too", err=True)
        if env_file:
            typer.echo(
                "note: the pod reads its variables from the Secret `quantsweep`, not --env-file", err=True
            )
    keys = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"] if in_a_bucket else []
    secrets = list(filter(os.environ.get, [URL_VARIABLE, "HF_TOKEN", "RAY_AUTH_TOKEN", *keys]))
    if secrets and not env_file and show != "kubernetes":
        typer.echo(f"note: secrets are not copied; to pass on {', '.join(secrets)}, use --env-file", err=True)


@app.command("list")
def list_(crontab: CrontabFile = None, as_json: Json = False) -> None:
    """Show the sweeps in the crontab."""
    from orchestrator.nightly.cron import Crontab

    entries = Crontab(crontab).entries
    if as_json:
        print_json([asdict(entry) for entry in entries])
        return
    for entry in entries:
        arguments = entry.command.rpartition(" -m orchestrator.cli ")[2]
        print(f"{entry.name}  at '{entry.when}'  quantsweep {arguments}")
    if not entries:
        print("No sweep is scheduled.")


@app.command()
def remove(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="As `schedule list` shows it, or the spec's file.")
    ],
    crontab: CrontabFile = None,
) -> None:
    """Take a sweep out of the crontab. Its results stay."""
    from orchestrator.nightly.cron import Crontab
    from orchestrator.spec import SweepSpec
    from orchestrator.store.files import safe_name

    installed = Crontab(crontab)
    if name not in [entry.name for entry in installed.entries]:
        name = safe_name(SweepSpec.from_file(name).name if os.path.isfile(name) else name)
    installed.remove(name)
    print(f"Removed {name}.")
