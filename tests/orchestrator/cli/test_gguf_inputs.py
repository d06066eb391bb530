"""What a GGUF file takes from the model's folder, through a sweep and its export."""

import gguf
import pytest
import transformers

from orchestrator import load_results
from quant.targets.gguf import llama_cpp_program
from tests.exports import export, sweep
from tests.llama_cpp import tiny_gguf_model
from tests.orchestrator.command import quantsweep
from tests.tiny_tokenizers import write_sentencepiece

GGUF = {"method": "gguf", "type": "Q8_0"}


def test_a_rows_size_follows_the_cards_facts_and_not_its_prose(tmp_path):
    model, results = tiny_gguf_model(tmp_path / "model", num_hidden_layers=1), tmp_path / "results"

    def run(licence, prose):
        (model / "README.md").write_text(f"---\nlicense: {licence}\n---\n{prose}")
        return sweep(tmp_path, model, GGUF)[1]

    first, reworded = run("mit", "A model."), run("mit", "A good model.")
    assert reworded.run_id == first.run_id
    (model / "README.md").write_text("---\nlicense: other\n---\n")
    refused = quantsweep("export", first.trial_id, tmp_path / "out", "--results", results)
    assert refused.code == 2 and "front matter" in refused.err

    longer = run("mit" + "x" * 320, "")
    assert (longer.trial_id, round((longer.file_size_mb - first.file_size_mb) * 1e6)) == (first.trial_id, 320)
    [file] = export(tmp_path, longer, "gguf").glob("*.gguf")
    assert file.stat().st_size == round(longer.file_size_mb * 1e6)
    assert gguf.GGUFReader(file).fields["general.license"].contents() == "mit" + "x" * 320
    assert load_results(results, latest=False).query("reused_from.isna()").method.value_counts()["base"] == 1


@pytest.mark.skipif(not llama_cpp_program("llama-perplexity"), reason="needs llama.cpp")
def test_a_chat_model_with_a_lone_tokenizer_model_is_exported_and_verified(tmp_path):
    model = tiny_gguf_model(tmp_path / "model", num_hidden_layers=1, bos_token_id=1, eos_token_id=2)
    (model / "tokenizer.json").unlink()
    (model / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}'
    )
    write_sentencepiece(model / "tokenizer.model", ["▁t", "he", "an", "▁a", "▁the", *"▁aehnt"])
    (model / "chat_template.jinja").write_text("{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}")
    _, in_gguf, woq = sweep(tmp_path, model, GGUF, {"method": "woq", "bits": 8})

    out = export(tmp_path, in_gguf, "gguf")
    assert not gguf.GGUFReader(next(out.glob("*.gguf"))).fields["tokenizer.ggml.add_space_prefix"].contents()
    done = quantsweep("verify", out)
    assert done.code == 0 and "are the scored model's" in " ".join(done.out.split())
    for format in ("packed", "hf", "compressed-tensors"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(export(tmp_path, woq, format))
        assert tokenizer.tokenize("the ant") == ["▁the", "▁", "an", "t"], format
