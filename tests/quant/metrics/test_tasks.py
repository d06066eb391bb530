"""A local task of lm-evaluation-harness, from a spec to the reports."""

import json
import math
import random
import shutil
import sys

import pytest
import torch
import transformers

from orchestrator.planning.inputs import Inputs
from quant import quantize
from quant.config import EvalConfig, MethodConfig
from quant.data.tasks import read_task
from quant.errors import InputError
from quant.metrics.tasks import load_tasks, score_tasks
from quantsweep import load_results
from tests.orchestrator.command import quantsweep
from tests.tiny import CHAT_TEMPLATE, WORDS

TASK = """
task: words
dataset_path: json
dataset_kwargs: {data_files: {test: data/words.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: question
doc_to_choice: choices
doc_to_target: answer
metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]
"""


@pytest.fixture
def examples(tmp_path, llama_dir):
    """Each answer is the choice that the unquantized model likes best, except in every fourth example."""
    model = transformers.AutoModelForCausalLM.from_pretrained(llama_dir)
    tokenizer, draw, examples = transformers.AutoTokenizer.from_pretrained(llama_dir), random.Random(0), []
    for number in range(24):
        question, choices = " ".join(draw.choices(WORDS, k=3 + number % 5)), draw.sample(WORDS, 4)
        logits = model(**tokenizer(question, return_tensors="pt")).logits[0, -1]
        best = int(logits[tokenizer.convert_tokens_to_ids(choices)].argmax())
        examples.append({"question": question, "choices": choices, "answer": (best + (number % 4 == 0)) % 4})
    (tmp_path / "data").mkdir()
    (tmp_path / "data/words.jsonl").write_text("\n".join(map(json.dumps, examples)))
    (tmp_path / "words.yaml").write_text(TASK)
    return examples


@pytest.fixture
def spec(tmp_path, llama_dir, text_file, examples):
    (tmp_path / "spec.yaml").write_text(
        f"models: {llama_dir}\ndatasets: {text_file}\nmethods: [{{method: woq, bits: 2}}]\n"
        "eval: {window: 32, max_tokens: 128, tasks: ./words.yaml, task_limit: 20}"
    )
    return tmp_path / "spec.yaml"


def test_scores_reach_the_rows_the_reports_and_best(tmp_path, spec):
    results = tmp_path / "results"
    done = quantsweep("run", spec, "--in-process", "--results", results)
    assert done.code == 0, done
    (base,), (quantized,) = load_results(results).sort_values("method").task_scores
    stderr = pytest.approx(math.sqrt(0.75 * 0.25 / 19))
    assert base.pop("higher_is_better") is True
    assert base == {"task": "words", "metric": "acc", "value": 0.75, "stderr": stderr, "samples": 20}
    assert quantized["value"] < 0.75
    shown = [path.read_text() for path in (results / "reports").glob("llama.[hm]*")]
    for text in (done.out, quantsweep("best", "--results", results).out, *shown):
        assert "words acc" in text and "0.750 ± 0.099" in text


def test_a_quantized_head_stays_as_it_is(tmp_path, llama_dir, examples):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama_dir, dtype=torch.bfloat16)
    model = quantize(model, bits=2, layers={"include": ["lm_head"]})
    seen = []
    model.lm_head.register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama_dir)
    (score,) = score_tasks(model, tokenizer, [str(tmp_path / "words.yaml")], None)
    assert score["value"] < 0.75 and set(seen) == {torch.float32}


@pytest.mark.parametrize("changed", ["words.yaml", "data/words.jsonl"])
def test_a_tasks_files_are_part_of_the_id(tmp_path, examples, changed):
    arguments = MethodConfig(method="base"), EvalConfig(tasks=[str(tmp_path / "words.yaml")])
    before = Inputs().of(*arguments)
    (tmp_path / changed).write_text((tmp_path / changed).read_text() + "\n")
    assert Inputs().of(*arguments) != before


def test_a_broken_task_is_named(tmp_path, examples):
    (tmp_path / "words.yaml").write_text(TASK.replace("test_split: test", "test_split: other"))
    with pytest.raises(InputError, match=r"cannot load .*words\.yaml"):
        load_tasks([str(tmp_path / "words.yaml")])
    (tmp_path / "data/words.jsonl").unlink()
    with pytest.raises(InputError, match=r"reads data/words\.jsonl"):
        Inputs().of(MethodConfig(method="base"), EvalConfig(tasks=[str(tmp_path / "words.yaml")]))


def test_the_missing_extra_is_named_before_any_trial(tmp_path, spec, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    done = quantsweep("run", spec, "--in-process", "--results", tmp_path / "results")
    assert done.code == 2 and "quantsweep[tasks]" in done.err
    assert not list(tmp_path.glob("results/trials/*"))


def test_a_task_that_generates_and_has_a_function(tmp_path, llama_dir, examples):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama_dir)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama_dir)
    for example in examples:
        ids = tokenizer(example["question"], return_tensors="pt").input_ids
        example["next"] = tokenizer.decode(model(ids).logits[0, -1].argmax(), skip_special_tokens=True)
    (tmp_path / "data/words.jsonl").write_text("\n".join(map(json.dumps, examples)))
    (tmp_path / "own.py").write_text("def target(doc):\n    return doc['next']\n")
    (tmp_path / "next.yaml").write_text(
        "include: words.yaml\ntask: next\noutput_type: generate_until\ndoc_to_choice: null\n"
        "doc_to_target: !function own.target\ngeneration_kwargs: {max_gen_toks: 1, until: ['</s>']}\n"
        "metric_list: [{metric: exact_match}]"
    )
    (score,) = score_tasks(model, tokenizer, [str(tmp_path / "next.yaml")], None)
    assert (score["metric"], score["value"], score["samples"]) == ("exact_match", 1.0, 24)
    assert {file.name for file in read_task(tmp_path / "next.yaml").files} >= {"own.py", "words.yaml"}


def test_the_chat_template_is_applied_if_asked(tmp_path, llama_dir, examples):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama_dir)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        llama_dir, chat_template=CHAT_TEMPLATE.replace("so {%", "so{%")
    )
    for example in examples:
        ids = tokenizer.convert_tokens_to_ids(["<s>", "su", *example["question"].split(), "</s>", "so"])
        example["choices"] = [f" {choice}" for choice in example["choices"]]
        logits = model(torch.tensor([ids])).logits[0, -1]
        example["answer"] = int(logits[[tokenizer.vocab[c.strip()] for c in example["choices"]]].argmax())
    (tmp_path / "data/words.jsonl").write_text("\n".join(map(json.dumps, examples)))
    (plain,), (chatted,) = (
        score_tasks(model, tokenizer, [str(tmp_path / "words.yaml")], None, chat) for chat in (False, True)
    )
    assert plain["value"] < chatted["value"] == 1


LONG = """
import datasets
from lm_eval.tasks.ruler.common_utils import get_tokenizer

def make(max_seq_lengths, pretrained, **_):
    word = get_tokenizer(pretrained=pretrained).convert_ids_to_tokens(9)
    rows = [{"input": f"{word} " * n, "outputs": [""], "max_length": n} for n in max_seq_lengths]
    return {"test": datasets.Dataset.from_list(rows)}
"""


def test_a_long_context_task_gets_its_lengths_and_a_tokenizer_that_runs_no_code(tmp_path, llama_dir, spec):
    model = shutil.copytree(llama_dir, tmp_path / "llama")
    (model / "own.py").write_text("raise RuntimeError('the code of the model ran')")
    settings = json.loads((model / "tokenizer_config.json").read_text())
    settings["auto_map"] = {"AutoTokenizer": [None, "own.Tokenizer"]}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "long.py").write_text(LONG)
    ruler = "!function lm_eval.tasks.ruler.common_utils"
    metrics = [f"{{metric: '{n}', aggregation: {ruler}.aggregate_metrics }}" for n in (20, 40, 4096)]
    (tmp_path / "words.yaml").write_text(
        "task: long\ncustom_dataset: !function long.make\ntest_split: test\noutput_type: generate_until\n"
        f"doc_to_text: input\ndoc_to_target: '{{{{outputs}}}}'\nprocess_results: {ruler}.process_results\n"
        f"generation_kwargs: {{max_gen_toks: 2, until: []}}\nmetric_list: [{', '.join(metrics)}]"
    )
    text = spec.read_text().replace(str(llama_dir), str(model))
    spec.write_text(text.replace("task_limit: 20", "task_metadata: {max_seq_lengths: [20, 40]}"))
    done = quantsweep("run", spec, "--in-process", "--results", tmp_path / "results")
    assert done.code == 0, done
    for scores in load_results(tmp_path / "results").task_scores:
        assert {score["metric"]: score["value"] for score in scores} == {"20": 1, "40": 1}


def test_the_chat_template_of_a_model_without_one_is_refused(tmp_path, spec):
    spec.write_text(spec.read_text().replace("task_limit: 20", "task_chat_template: true"))
    done = quantsweep("run", spec, "--in-process", "--results", tmp_path / "results")
    assert done.code == 2 and "model llama has no chat template" in done.err
