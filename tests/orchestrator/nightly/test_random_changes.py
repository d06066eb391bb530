"""Whatever changes between two nights of real tiny models, no answer is stale and no night is quiet.

The truth comes from a run of the changed files that has no history: new results, and an empty cache.
"""

import json
import os
import random
import shutil
from datetime import timedelta
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from orchestrator import load_results
from quant import quantize, save_quantized
from tests.orchestrator.clocks import HOUR, YEAR, clock_off_by
from tests.orchestrator.command import quantsweep
from tests.orchestrator.nightly.faults import failing
from tests.tiny import CHAT_TEMPLATE, WORDS, tiny_chats, tiny_model, write_chats, write_text

CLOCKS = (timedelta(0), HOUR, YEAR, -HOUR, -YEAR)
SPEC = {
    "name": "s",
    "models": ["./models/*"],
    "datasets": ["./text.txt", "./chats.jsonl"],
    "eval": {"window": 32, "max_tokens": 64},
    "methods": [{"method": "woq", "bits": 4}, {"method": "checkpoint", "path": "./theirs"}],
    "exclude": [
        {"model": "a", "dataset": "chats"},
        {"model": "b", "dataset": "text"},
        {"model": "a", "method": "woq"},
        {"model": "b", "method": "checkpoint"},
    ],
    "tolerances": {"time": 1000},
}
SCORES = ["status", "perplexity", "kl_divergence"]


def write_checkpoint(files, bits):
    model = AutoModelForCausalLM.from_pretrained(files / "models/a")
    shutil.rmtree(files / "theirs", ignore_errors=True)
    save_quantized(quantize(model, "woq", bits=bits), files / "theirs", format="compressed-tensors")


def edit_json(path, change):
    change(data := json.loads(path.read_text()))
    path.write_text(json.dumps(data))


def other_weights(path, draw):
    weights = load_file(path)
    name = draw.choice(sorted(name for name, each in weights.items() if each.is_floating_point()))
    save_file(weights | {name: weights[name] * draw.choice([0.5, 3, torch.nan])}, path, {"format": "pt"})


def other_tokens(data):
    ids = data["model"]["vocab"]
    ids |= {word: ids[other] for word, other in zip(WORDS, reversed(WORDS), strict=True)}


def other_chats(path, draw):
    write_chats(path, tiny_chats(seed=draw.randint(1, 99)))


# For each file, a change after which it is still valid.
EDITS = {
    "models/a/model.safetensors": other_weights,
    "models/b/model.safetensors": other_weights,
    "models/b/config.json": lambda path, _: edit_json(path, lambda data: data.update(rms_norm_eps=0.1)),
    "models/b/tokenizer.json": lambda path, _: edit_json(path, other_tokens),
    "models/b/tokenizer_config.json": lambda path, _: edit_json(path, lambda d: d.update(bos_token="ba")),
    "models/b/generation_config.json": lambda path, _: edit_json(path, lambda d: d.update(max_length=9)),
    "models/b/chat_template.jinja": lambda path, _: path.write_text(CHAT_TEMPLATE.replace("'su'", "'ki'")),
    "text.txt": lambda path, draw: write_text(path, draw.randint(1, 99)),
    "chats.jsonl": other_chats,
    "theirs/model.safetensors": lambda path, _: write_checkpoint(path.parents[1], bits=4),
    "theirs/config.json": lambda path, _: path.write_text(path.read_text() + "\n"),
}


def change(files, name, how, draw):
    """The file keeps its time, as it does when `cp -p` or `rsync` puts another in its place."""
    path = files / name
    before = path.stat()
    if how == "delete":
        return path.unlink()
    if how == "cut":
        path.write_bytes(path.read_bytes()[: draw.randrange(min(before.st_size, 200))])
    else:
        EDITS[name](path, draw)
    return os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture(scope="module")
def first_nights(tmp_path_factory):
    """The files, and the results of their first night under each of two clocks."""
    home = tmp_path_factory.mktemp("nights")
    files = home / "files"
    for seed, name in enumerate("ab"):
        tiny_model(files / "models" / name, seed=seed, chat_template=CHAT_TEMPLATE, num_hidden_layers=1)
    write_text(files / "text.txt")
    write_chats(files / "chats.jsonl")
    write_checkpoint(files, bits=8)
    (files / "s.json").write_text(json.dumps(SPEC))
    assert {f"models/b/{path.name}" for path in (files / "models/b").iterdir()} <= EDITS.keys()
    shutil.copytree(files, home / "kept")
    for number, error in enumerate((timedelta(0), YEAR)):
        with clock_off_by(error):
            done = quantsweep("nightly", files / "s.json", "--in-process", "--results", home / str(number))
        assert done.code == 0, done
    return home


def scores(results):
    rows = load_results(results).astype(object).to_dict("records")
    return {(row["model"], row["dataset"], row["method"]): row for row in rows}


def alike(row, other):
    return [row[name] for name in SCORES] == pytest.approx([other[name] for name in SCORES], nan_ok=True)


def worse(was, now):
    """Whether anyone would call it so, by margins well past the default tolerances."""
    if now is None or now["status"] != "ok":
        return True
    same_data = now["dataset_fingerprint"] == was["dataset_fingerprint"]
    more_kl = same_data and now["kl_divergence"] > 1.3 * was["kl_divergence"] + 1e-6
    return more_kl or (
        (same_data or now["method"] == "base") and now["perplexity"] > 1.01 * was["perplexity"]
    )


def check(home, seed, tmp_path):
    draw, files, results = random.Random(seed), home / "files", tmp_path / "results"
    shutil.rmtree(files)
    shutil.copytree(home / "kept", files)
    shutil.copytree(home / draw.choice("01"), results)
    baseline = scores(results)

    def ask(*words):
        return quantsweep(*words, "--results", results)

    if draw.random() < 0.25:
        with clock_off_by(draw.choice(CLOCKS)), failing(4, KeyboardInterrupt()):
            assert ask("nightly", files / "s.json", "--in-process").code == 130
    # The first seeds edit each file in turn. The next two change only the clock, and take a model away.
    changes = dict.fromkeys(list(EDITS)[seed : seed + 1], "edit")
    if seed == len(EDITS) + 1:
        changes = {"models/b/config.json": "delete"}
    elif seed > len(EDITS):
        changes = {name: draw.choice(["edit", "cut", "delete"]) for name in draw.sample(list(EDITS), 2)}
    for name in sorted(changes, reverse=True):  # a checkpoint is made before its model is damaged
        if (files / name).exists():
            change(files, name, changes[name], draw)
    earlier = set(load_results(results, latest=False).run_id)
    with clock_off_by(draw.choice(CLOCKS)):
        night = ask("nightly", files / "s.json", "--in-process", "--json")
    with mock.patch.dict(os.environ, QUANTSWEEP_CACHE=str(tmp_path / "cache")):
        fresh = quantsweep("run", files / "s.json", "--in-process", "--results", tmp_path / "truth")
    if fresh.code == 2:
        assert night.code == 2 and "stopped with an error" in (results / "reports/index.html").read_text()
        return

    verdict, truth, shown = json.loads(night.out), scores(tmp_path / "truth"), scores(results)
    first_run = next(iter(baseline.values()))["run_id"]
    assert verdict["run_id"] not in earlier
    for trial, row in truth.items():
        assert alike(shown[trial], row) and shown[trial]["run_id"] != first_run, trial
    compared = ask("compare", "--json")
    assert (compared.code, json.loads(compared.out)["after"]) == (night.code, verdict["run_id"])

    harmed = [trial for trial, row in baseline.items() if worse(row, truth.get(trial))]
    assert night.code in (2, 3) or not harmed, harmed
    assert night.code == 0 or changes
    if any(not alike(row, baseline[trial]) for trial, row in truth.items()):
        assert verdict["comparison"]["differences"]
    for model, dataset, method in (trial for trial in baseline if trial[2] != "base"):
        done = ask("best", "--model", model, "--dataset", dataset)
        if "Ship " in done.out:
            assert (model, dataset, method) not in harmed
            (answer,) = json.loads(ask("best", "--model", model, "--dataset", dataset, "--json").out)
            assert answer["best"]["kl_divergence"] == pytest.approx(
                truth[model, dataset, method]["kl_divergence"]
            )
        else:
            assert night.code and ("Flagged: " in done.out or done.code == 2)


@pytest.mark.parametrize("seed", range(20))
def test_no_stale_answer_and_no_quiet_night(first_nights, seed, tmp_path):
    check(first_nights, seed, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20, 80))
def test_the_same_under_many_more_changes(first_nights, seed, tmp_path):
    check(first_nights, seed, tmp_path)


def test_a_replaced_checkpoint_is_named_as_the_cause(first_nights, tmp_path):
    files = first_nights / "files"
    shutil.rmtree(files)
    shutil.copytree(first_nights / "kept", files)
    write_checkpoint(files, bits=4)
    results = shutil.copytree(first_nights / "0", tmp_path / "results")
    done = quantsweep("nightly", files / "s.json", "--in-process", "--results", results)
    assert done.code == 3 and "; changed: checkpoint content" in done.out
    assert f"checkpoint content of {files / 'theirs'}: " in done.out and "nothing in" not in done.out
