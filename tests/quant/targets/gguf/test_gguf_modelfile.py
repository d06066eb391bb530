"""Ollama imports a file by its Modelfile, and then prompts the model as transformers does."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import time

import pytest
import transformers

from quant.targets.gguf.description import describe
from quant.targets.gguf.modelfile import modelfile
from tests.llama_cpp import export_unquantized, load_model, tiny_gguf_model
from tests.llama_server import outside

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
# It has a default system message that tries the quoting, and a prompt that earlier replies lack.
TEMPLATE = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}"
    '{% raw %}Be """ {{ .Prompt }} \\ größe\u00a0{% endraw %}{% endif %}'
    + TURNS
    + "<|im_start|>assistant\n<think>"
)
ROLES = ("system", "user", "assistant", "user", "assistant", "user")
CHAT = [{"role": role, "content": f"text {index}"} for index, role in enumerate(ROLES)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny_gguf_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.6, "top_k": 20}')
    return folder


def written(folder, template):
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return modelfile("m.gguf", describe(load_model(folder), folder).metadata)


def test_it_has_the_models_defaults_and_stops_at_the_end_of_a_reply(folder):
    lines = written(folder, TEMPLATE).splitlines()
    parameters = ["temperature 0.6", "top_k 20", 'stop "<|im_end|>"']
    assert lines[:4] == ["FROM ./m.gguf", *(f"PARAMETER {each}" for each in parameters)]
    assert lines[5].startswith('TEMPLATE """') and lines[5].count('"""') == 2


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages[-1].content }}",
        TURNS.replace("m.role", "loop.index"),
        "{{ raise_exception('No.') }}",
        "{% if",
    ],
)
def test_a_template_that_would_come_out_otherwise_is_left_to_ollama(folder, template):
    assert written(folder, template).splitlines()[-1].startswith("# The model's chat template could not")


@contextlib.contextmanager
def ollama(home):
    """A server of its own on loopback. It yields a function that runs a command, and one that asks a route."""
    program = outside("QUANTSWEEP_OLLAMA", "Ollama's program") / "ollama"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = dict(PATH=os.defpath, HOME=str(home), OLLAMA_HOST=f"127.0.0.1:{port}", OLLAMA_NO_CLOUD="1")

    def run(*words):
        return subprocess.run([program, *words], env=env, capture_output=True, text=True, timeout=120)

    def ask(route, **body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            connection.request("POST", route, json.dumps(body))
            return json.loads(connection.getresponse().read())

    with subprocess.Popen([program, "serve"], env=env, stdout=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + 60
            while run("list").returncode:
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            yield run, ask
        finally:
            server.terminate()


def test_ollama_prompts_with_the_same_text_and_tokens_as_transformers(folder, tmp_path):
    (folder / "Modelfile").write_text(written(folder, TEMPLATE), encoding="utf-8")
    export_unquantized(folder, folder / "m.gguf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with ollama(tmp_path) as (run, ask):
        assert (done := run("create", "tiny", "-f", folder / "Modelfile")).returncode == 0, done.stderr
        assert ["temperature", "0.6"] in map(
            str.split, ask("/api/show", model="tiny")["parameters"].splitlines()
        )
        for chat in (CHAT, CHAT[1:], CHAT[:2], CHAT[1:2]):
            given = dict(
                model="tiny", messages=chat, stream=False, options={"num_predict": 1, "num_thread": 1}
            )
            text = ask("/api/chat", **given, _debug_render_only=True)["_debug_info"]["rendered_template"]
            assert tokenizer.bos_token + text == tokenizer.apply_chat_template(chat, tokenize=False)
            tokens = tokenizer.apply_chat_template(chat)["input_ids"]
            assert ask("/api/chat", **given)["prompt_eval_count"] == len(tokens)
