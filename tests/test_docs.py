"""The examples in docstrings and in the manual run, and the manual's links, specs and commands hold."""

import doctest
import importlib
import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest
import yaml
from typer.main import get_command

from orchestrator import SweepSpec, load_results, run_sweep
from orchestrator.cli import build_app
from orchestrator.cli.spec_flags import read_sweep
from tests.llama_cpp import export_unquantized, load_model, sample_text, tiny_gguf_model
from tests.manual import PAGES, ROOT, arguments_of_quantsweep, blocks, prose, shell_lines
from tests.orchestrator.command import quantsweep
from tests.tiny import CHAT_TEMPLATE, write_chats

WITH_EXAMPLES = sorted(
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for package in ("quant", "orchestrator")
    for path in (ROOT / package).rglob("*.py")
    if ">>> " in path.read_text(encoding="utf-8")
)
MANUAL = [page for page in PAGES if page.startswith("docs/")]
# The plug-in's page is run by its own tests, with the plug-in installed.
PLUG_INS = "docs/plugins.md"
SPECS = [
    pytest.param(block, id=f"{page}-{number}")
    for page in PAGES
    for number, (_, block) in enumerate(blocks(page, "yaml"))
    if page != PLUG_INS and "apiVersion" not in block
]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_a_docstrings_examples_give_what_they_show(name):
    result = doctest.testmod(importlib.import_module(name))
    assert result.attempted and not result.failed


def links(page):
    """The file and the anchor of each link within the repository."""
    for link in re.findall(r"\]\((?!http)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        yield ((ROOT / page).parent / name if name else ROOT / page).resolve(), anchor


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path.relative_to(ROOT.resolve()).as_posix()), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), target


@pytest.mark.parametrize("page", PAGES)
def test_the_files_and_benchmarks_that_a_page_names_exist(page):
    paths = re.findall(
        r"(?<=[ `])(?:quant|orchestrator|tests|benchmarks|specs|deploy)/[\w/.-]*\w", PAGES[page]
    )
    paths += [f"benchmarks/{name}.py" for name in re.findall(r"-m benchmarks\.(\w+)", PAGES[page])]
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_index_lists_every_page():
    listed = {target for target, _ in links("docs/README.md")}
    assert [page for page in MANUAL if (ROOT / page).resolve() not in listed] == ["docs/README.md"]


@pytest.mark.parametrize("page", MANUAL)
def test_a_page_opens_with_a_command(page):
    """At most one paragraph stands between the title and a block of shell."""
    assert re.match(r"# .+\n\n(([^`|#\n].*\n)(.+\n)*\n)?```sh\n", PAGES[page])


@pytest.fixture
def named_files(tmp_path, monkeypatch):
    """Empty files and folders under the names that the examples use. Checking a spec opens none of them."""
    monkeypatch.chdir(tmp_path)
    for name in ("other.txt", "notes.txt", "chats.jsonl", "tickets.csv", "theirs.gguf"):
        Path(name).touch()
    for name in ("my-model", "my-lora", "runs/checkpoint-1"):
        Path(name).mkdir(parents=True)
        Path(name, "config.json").touch()


@pytest.mark.parametrize("block", SPECS)
def test_a_spec_or_a_part_of_one_is_valid(block, named_files):
    given = yaml.safe_load(block)
    least = {"models": ["phi"], "datasets": ["pydoc"], "methods": [{"method": "woq", "bits": 4}]}
    spec = SweepSpec.from_dict(least | (given if isinstance(given, dict) else {"methods": given}))
    assert len(list(spec.combinations())) > 1


def disarmed(command, check_flags=False, lenient=False):
    """Makes a command only parse its arguments. A lenient one may lack those that it needs."""

    def check(**given):
        if check_flags and given.get("method"):
            names = ("spec", "model", "method", "bits", "data", "window", "max_tokens")
            read_sweep(*(given[name] for name in names))

    command.callback, command.invoke_without_command, command.no_args_is_help = check, True, False
    for parameter in command.params:
        parameter.callback = None  # one of them would install completion
        parameter.required &= not lenient
        if parameter.name == "results":  # its parser may open a bucket
            parameter.type_cast_value = lambda context, value: value
    for below in getattr(command, "commands", {}).values():
        disarmed(below, check_flags, lenient)
    return command


def complaint(command, arguments):
    try:
        command.main(list(arguments), "quantsweep", standalone_mode=False)
    except Exception as error:  # noqa: BLE001
        return f"quantsweep {shlex.join(arguments)}: {error}"


@pytest.mark.parametrize("page", PAGES)
def test_every_command_line_parses(page, named_files):
    whole = disarmed(get_command(build_app()), check_flags=page != PLUG_INS)
    lines = [
        arguments_of_quantsweep(words) for _, block in blocks(page, "sh") for words in shell_lines(block)
    ]
    found = [complaint(whole, arguments) for arguments in lines if arguments is not None]
    in_a_sentence = disarmed(get_command(build_app()), lenient=True)
    for mention in re.findall(r"`quantsweep ([a-z-][^`]*)`", prose(page)):
        found.append(
            complaint(in_a_sentence, ["1" if word in ("N", "X") else word for word in shlex.split(mention)])
        )
    assert list(filter(None, found)) == []


@pytest.mark.parametrize(
    "line",
    [
        "quantsweep rum",
        "A=1 quantsweep run sweep.yaml --worker 2",
        "srun --nodes 1 quantsweep export TRIAL_ID",
        "ray job submit -- quantsweep export TRIAL_ID DIR --format onnx",
        "quantsweep schedule add sweep.yaml --et 02:00 > out",
        "quantsweep plan --model phi --method woq,bits=9",
    ],
)
def test_a_wrong_command_line_would_be_noticed(line):
    arguments = arguments_of_quantsweep(shlex.split(line))
    assert complaint(disarmed(get_command(build_app()), check_flags=True), arguments)


SMOL = "HuggingFaceTB/SmolLM2-135M"
# The examples of these pages are run in order. Each page must leave this many measured rows.
ROWS = {
    "docs/sweep.md": 8,
    "docs/own-data.md": 8,
    "docs/queries.md": 3,
    "docs/reference/best.md": 3,
    "docs/reference/checkpoints.md": 2,
    "docs/reference/commands.md": 3,
    "docs/reference/data.md": 2,
    "docs/reference/export.md": 3,
    "docs/reference/measurements.md": 2,
    "docs/reference/methods.md": 4,
    "docs/reference/models.md": 0,
    "docs/reference/nonlinear.md": 2,
    "docs/reference/spec.md": 0,
}
AFTER_A_SWEEP = {"docs/queries.md", "docs/reference/best.md", "docs/reference/export.md"}
PYTHON_RUN_ELSEWHERE = {
    PLUG_INS: "tests/quant/methods/test_plugins.py",
    "docs/queries.md": "tests/orchestrator/store/test_frame.py",
}
# The others would change the crontab or the shell's settings.
RUN_COMMANDS = {
    "-h",
    "auto",
    "init",
    "schema",
    "functions",
    "plan",
    "run",
    "status",
    "best",
    "export",
    "verify",
}


@pytest.fixture(scope="module")
def users_folder(tmp_path_factory):
    """What the examples take the reader to have. A folder named like a Hub id is found before the Hub is asked."""
    import peft

    folder = tmp_path_factory.mktemp("user")
    model = tiny_gguf_model(folder / SMOL, num_hidden_layers=1, max_position_embeddings=512)
    (model / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    for name in ("distilbert/distilgpt2", "my-model", "runs/checkpoint-1"):
        shutil.copytree(model, folder / name)
    export_unquantized(model, folder / "theirs.gguf")
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    peft.get_peft_model(load_model(model), adapter).save_pretrained(folder / "my-lora")
    (folder / "notes.txt").write_text(sample_text(words=8000))
    tickets = (f'{n},ticket {n},"{sample_text(n, words=100)}"' for n in range(1, 20))
    (folder / "tickets.csv").write_text("\n".join(["id,title,body", *tickets]))
    write_chats(folder / "chats.jsonl")
    return folder


class Reader:
    """Follows a page's examples, without Ray."""

    trial_id = None

    def types(self, words):
        if words[:2] == ["python", "-c"]:
            return exec(words[2], {})
        arguments = arguments_of_quantsweep(words)
        if not arguments or arguments[0] not in RUN_COMMANDS:
            return None
        arguments = [self.trial_id if word == "TRIAL_ID" else word for word in arguments]
        done = quantsweep(*arguments, *["--in-process"] * (arguments[0] in ("run", "auto")))
        assert done.code == 0, f"{shlex.join(words)}\n{done.out}{done.err}"
        if arguments[0] == "best":
            self.trial_id = re.search(r"quantsweep export (\w+)", done.out)[1]
        return None

    def follows(self, page):
        for language, block in blocks(page):
            if language == "sh":
                for words in shell_lines(block):
                    self.types(words)
            elif language == "yaml" and (name := re.match(r"# (\S+\.yaml)\n", block)):
                Path(name[1]).write_text(block)
            # The harness would download its task's data.
            elif language == "python" and page not in PYTHON_RUN_ELSEWHERE and "lm_eval" not in block:
                exec(block, {})


@pytest.mark.parametrize("page", ROWS)
def test_a_pages_examples_run_on_a_tiny_model(page, users_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(users_folder, tmp_path / "user"))
    monkeypatch.setattr("quantsweep.run_sweep", partial(run_sweep, in_process=True))
    reader = Reader()
    if page in AFTER_A_SWEEP:
        flags = f"--model {SMOL} --method woq,bits=4,8,group_size=64 --window 64 --max-tokens 256"
        reader.types(["quantsweep", "run", *flags.split()])
    reader.follows(page)
    statuses = list(load_results("results", latest=False).status) if Path("results").exists() else []
    assert statuses == ["ok"] * ROWS[page]


@pytest.mark.slow
def test_the_examples_of_auto_each_write_a_model(users_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(users_folder, tmp_path / "user"))
    Reader().follows("docs/pick.md")
    assert len(list(Path().glob("*-llama.cpp*/*.gguf"))) == 3
    assert Path("served/model.safetensors").exists()


def test_no_page_has_python_that_nothing_runs():
    assert {page for page in PAGES if blocks(page, "python")} <= {*ROWS, *PYTHON_RUN_ELSEWHERE}
