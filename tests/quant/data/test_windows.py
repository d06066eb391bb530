import pytest
from transformers import AutoTokenizer

from quant.data.windows import cut_windows
from quant.errors import InputError
from tests.tiny import WORDS

TEXT = " ".join(WORDS[:10])  # tokens 3 to 12


@pytest.mark.parametrize(
    ("model", "text", "bos", "expected"),
    [
        ("llama_dir", TEXT, "default", [[1, 3, 4, 5], [6, 7, 8, 9]]),
        ("llama_dir", f"<s> {TEXT}", "default", [[1, 3, 4, 5], [6, 7, 8, 9]]),
        ("gpt2_dir", TEXT, "default", [[3, 4, 5, 6], [7, 8, 9, 10]]),
        ("llama_dir", TEXT, "window", [[1, 3, 4, 5], [1, 6, 7, 8], [1, 9, 10, 11]]),
        ("gpt2_dir", TEXT, "window", [[1, 3, 4, 5], [1, 6, 7, 8], [1, 9, 10, 11]]),
    ],
)
def test_windows_are_whole_and_bos_is_never_doubled(request, model, text, bos, expected):
    tokenizer = AutoTokenizer.from_pretrained(request.getfixturevalue(model))
    assert cut_windows(tokenizer, text, 4, bos, None, "notes").tolist() == expected


def test_max_tokens_keeps_the_first_windows_of_the_whole_text(llama_dir, text_file):
    tokenizer, text = AutoTokenizer.from_pretrained(llama_dir), (text_file.read_text() + " ") * 5
    whole = cut_windows(tokenizer, text, 32, "default", None, "notes")
    assert cut_windows(tokenizer, text, 32, "default", 100, "notes").tolist() == whole[:3].tolist()


def test_a_text_shorter_than_a_window_is_refused(llama_dir):
    with pytest.raises(InputError, match="notes has 11 tokens, less than one window of 64"):
        cut_windows(AutoTokenizer.from_pretrained(llama_dir), TEXT, 64, "default", None, "notes")


@pytest.mark.parametrize("model", ["llama_dir", "gpt2_dir"])
@pytest.mark.parametrize("gap", ["", " " * 3000], ids=["joined", "nothing to join by"])
def test_a_text_tokenized_in_pieces_has_the_tokens_of_the_whole(request, model, gap, text_file, monkeypatch):
    monkeypatch.setattr("quant.data.windows._PIECE", 1500)
    monkeypatch.setattr("quant.data.windows._SHARED", 200)
    tokenizer = AutoTokenizer.from_pretrained(request.getfixturevalue(model))
    text = gap.join([text_file.read_text()] * 2)
    ids = tokenizer(text)["input_ids"]
    assert cut_windows(tokenizer, text, len(ids), "default", None, "notes").tolist() == [ids]
