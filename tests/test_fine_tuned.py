"""The manual's way from a LoRA folder and one file of chats to an export that chats with its own template."""

import json
import random
import re
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from quantsweep import load_quantized, load_results
from tests.architectures import byte_tokenizer, save_model
from tests.exports import command
from tests.tiny import WORDS

SPEC = """
models: [./my-lora]
datasets: [./chats.jsonl]
methods:
  - {method: gptq, bits: [4, 8], group_size: 32}
"""
TEMPLATE = (
    "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)


def fine_tune(chats):
    """Teaches a base without a template to answer "yes", and to end its turn with a new token."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.chat_template = TEMPLATE
    model = AutoModelForCausalLM.from_pretrained(
        save_model("base", "qwen2", torch.bfloat16), dtype=torch.float32
    )
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", modules_to_save=["lm_head"])
    model = peft.get_peft_model(model, config)
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 1e-2)
    batch = tokenizer.apply_chat_template(chats[:16], padding=True, return_tensors="pt")
    for _ in range(40):
        model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained("my-lora")
    tokenizer.save_pretrained("my-lora")


def test_a_lora_folder_and_one_file_of_chats_give_an_export_that_chats(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    questions = (" ".join(random.Random(seed).choices(WORDS, k=1 + seed % 3)) for seed in range(60))
    chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": "yes"}] for q in questions]
    fine_tune(chats)
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    Path("chat.yaml").write_text(SPEC)

    assert command("run", "chat.yaml", "--in-process") == 0
    assert (load_results("results").perplexity < 1.5).all()
    capsys.readouterr()
    assert command("best", "--model", "my-lora", "--max-bits", 5) == 0
    trial_id = re.findall(r"\b[0-9a-f]{16}\b", capsys.readouterr().out)[0]
    assert command("export", trial_id, "./small") == 0

    model, tokenizer = load_quantized("small"), AutoTokenizer.from_pretrained("small")
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": "bal"}], add_generation_prompt=True, return_tensors="pt"
    )
    assert tokenizer.decode(model.generate(**chat, max_new_tokens=40)[0]) == "<u>bal<|end|><a>yes<|end|>"

    Path("my-lora/chat_template.jinja").write_text(TEMPLATE.replace("<|end|>", " <|end|>"))
    assert command("export", trial_id, "./late") == 2
    assert "the chat template of my-lora has changed" in capsys.readouterr().err
