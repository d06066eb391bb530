import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from quant.config import DatasetConfig
from quant.data import load_data
from quant.errors import InputError

CHAT = [{"role": "user", "content": "Where to?"}, {"role": "assistant", "content": "North, then east."}]
SHAREGPT = [{"from": "human", "value": "Where to?"}, {"from": "gpt", "value": "North, then east."}]


def load(folder, name, content, **fields):
    path = folder / name
    if isinstance(content, str):
        path.write_text(content)
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(content), path)
    else:
        path.write_text(
            json.dumps(content) if path.suffix == ".json" else "\n".join(map(json.dumps, content))
        )
    return load_data(DatasetConfig(name="d", path=str(path), **fields))


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        {"messages": json.dumps(CHAT)},
        {"prompt": "Where to?", "messages": CHAT},
        {"dialogue": CHAT},
        {"Conversations": SHAREGPT},
        {"prompt": "Where to?", "completion": "North, then east."},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT]},
    ],
)
def test_every_form_gives_the_same_conversation(tmp_path, suffix, row):
    assert [chat.messages for chat in load(tmp_path, f"a.{suffix}", [{"id": "c-1", **row}]).chats] == [CHAT]


def test_chats_come_from_a_csv_file_and_from_a_dataset_folder(tmp_path):
    pairs = load(tmp_path, "a.csv", 'id,prompt,completion\n1,Where to?,"North, then east."\n')
    (tmp_path / "set").mkdir()
    load(tmp_path / "set", "train.jsonl", [{"messages": CHAT}])
    assert load_data(DatasetConfig(name="d", path=str(tmp_path / "set"))) == pairs
    assert pairs.chats[0].messages == CHAT


def test_a_system_prompt_and_tools_are_kept(tmp_path):
    tools = [{"type": "function", "function": {"name": "go"}}]
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "go", "arguments": '{"to": 1}'}}]}
    (chat,) = load(tmp_path, "a.jsonl", [{"system": "Be brief.", "tools": tools, "messages": [call]}]).chats
    assert (chat.messages[0], chat.tools) == ({"role": "system", "content": "Be brief."}, tools)
    assert chat.messages[1]["tool_calls"][0]["function"]["arguments"] == {"to": 1}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", [{"text": "the text", "messages": CHAT}]),
        ("a.jsonl", [{"id": "r1", "body": "the text", "tags": ["x", "y"]}]),
        ("a.csv", "id,body,year\n1,the text,2020\n"),
        ("a.csv", "body\nthe text\n"),
        ("a.csv", "Content\n\nid,text\n1,the text\n"),
        ("a.csv", "Text,\n,\nid,text\n1,the text\n"),
        ("a.csv", "Text\nid;body\n1;the text\n"),
        ("a.csv", "Exported, 2024\nid,text\n1,the text\n"),
        ("a.csv", ",text\n0,the text\n"),
        ("a.csv", "id,text\n1,the text,\n"),
        ("a.tsv", "id\ttext\n1\tthe text\n"),
    ],
)
def test_the_one_column_of_text_is_found(tmp_path, name, content):
    assert load(tmp_path, name, content).text == "the text"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", [{"id": "a1", "text": ["x", "y"]}], "'text' is not text; its columns are id, text"),
        ("a.jsonl", [{"id": "a1", "tokens": [1, 2]}], "one of id, tokens"),
        ("a.parquet", [{"key": "a1", "tokens": [1, 2]}], "one of key, tokens"),
        ("a.jsonl", [{"title": "A title", "parts": ["a much longer text"]}], "one of title, parts"),
        ("a.jsonl", [{"chosen": CHAT, "rejected": CHAT}], "one of chosen, rejected"),
        ("a.jsonl", [{"id": "a1", "messages": ["hi"]}], "'messages' is not a list of turns"),
        ("a.jsonl", [{"messages": CHAT}, {"text": "x"}], "line 2: it has no 'messages'"),
        ("a.jsonl", [{"messages": [{"role": "narrator", "content": "x"}]}], "line 1: the role 'narrator'"),
        ("a.jsonl", [{"messages": [{"role": "user", "content": [{"type": "image"}]}]}], "not text"),
        (
            "a.csv",
            "id,body,kind\n1,one body,image\n2,two bodies,text\n3,x y,video\n",
            "one of id, body, kind",
        ),
        ("a.csv", "name,kind\nann,image\nbob,text\neve,video\n", "one of name, kind"),
        ("a.csv", "1,one body,image\n2,two bodies,text\n3,x y,video\n", "no header"),
        ("a.csv", "id,text,label\n1,hello, world,\n2,fine,pos\n", "line 2: 4 cells under a header of 3"),
        ("a.csv", "id,text,label\n1,fine,pos\n2,broken\nhere,neg\n", "line 3: 2 cells under a header of 3"),
    ],
)
def test_doubt_is_refused_with_its_place_or_the_columns(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        load(tmp_path, name, content)


def test_a_named_column_comes_first(tmp_path):
    rows = [{"text": "the text", "chosen": CHAT, "prompt": "a prompt"}]
    assert load(tmp_path, "a.jsonl", rows, column="chosen").chats[0].messages == CHAT
    assert load(tmp_path, "a.jsonl", rows, column="prompt").text == "a prompt"
