"""`quantsweep publish`."""

import shlex
from typing import Annotated

import typer

from orchestrator.cli.common import print_table, say
from orchestrator.cli.verify import FAULTY, Export, TrustRemoteCode, passes
from orchestrator.text import count, printable
from quant.errors import InputError
from quant.targets.registry import CONTAINERS

_MOST_NAMED = 5


def publish(
    folder: Export,
    repository: Annotated[str, typer.Argument(metavar="REPO", help="OWNER/NAME on the Hugging Face Hub.")],
    public: Annotated[
        bool, typer.Option("--public", help="Let anyone download it. Default: private.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Remove any other weights and tokenizer from the repository.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Verify it and list its files, but do not contact the Hub.")
    ] = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Verify an export, and upload it to the Hugging Face Hub."""
    from quant.models.loading import silence_libraries

    silence_libraries()
    from quant.export.receipt import file_names, read_receipt
    from quant.export.upload import check_repository, own_files, sign_in, upload

    folder = folder.expanduser()
    check_repository(repository)
    hub = None if dry_run else sign_in()
    if not passes(folder, trust_remote_code):
        say("Nothing was uploaded.")
        raise typer.Exit(FAULTY)
    if (receipt := read_receipt(folder)) is None:
        raise InputError(f"{folder} has no receipt, so its content cannot be verified; export it again")
    names = own_files(folder, receipt)
    sizes = [(folder / name).stat().st_size for name in names]
    print()
    print_table(["file", "bytes"], zip(names, map("{:,}".format, sizes), strict=True), right=["bytes"])
    print()
    if left := [name for name in file_names(folder) if name not in names]:
        listed = ", ".join(left[:_MOST_NAMED]) + " and more" * (len(left) > _MOST_NAMED)
        print(printable(f"It leaves out what is no part of the export: {listed}."))
    what = f"{count(len(names), 'file')} of {sum(sizes) / 1e6:,.1f} MB"
    if hub is None:
        print(f"Without --dry-run it uploads {what} to the {_kind(not public)} repository {repository}.")
    else:
        say(f"Uploading to {repository}.")
        url, private, removed = upload(hub, folder, names, repository, public, replace)
        print(printable(f"Uploaded {what} to the {_kind(private)} repository {url}"))
        if removed:
            print(printable(f"Removed from it: {', '.join(removed)}."))
        if private and public:
            print("It was private already, and stays so until you change that in its settings.")
    if commands := CONTAINERS[receipt.format].load().hub_commands(repository, receipt.weights):
        print("To serve it from there:")
        print(*(printable(f"  {shlex.join(command)}") for command in commands), sep="\n")


def _kind(private: bool) -> str:
    return "private" if private else "public"
