"""Tiny random models and data, made on the spot."""

import csv
import json
import random
from pathlib import Path

WORDS = [a + b + c for a in "bdgkmnpst" for b in "aeiou" for c in ("", "l", "n", "r", "x")]
POSITIONS = 128
# It uses only words that the tiny tokenizer has: a role is one word, and a turn ends with the EOS token.
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ {'system': 'sa', 'user': 'su', 'assistant': 'so'}[m.role] }} "
    "{{ m.content }} {{ eos_token }}\n{% endfor %}{% if add_generation_prompt %}so {% endif %}"
)


def write_text(path, seed=0, words=3000):
    """Lines of made-up words, one token each."""
    rng = random.Random(seed)
    drawn = rng.choices(WORDS, k=words)
    Path(path).write_text("\n".join(" ".join(drawn[i : i + 20]) for i in range(0, words, 20)))
    return Path(path)


def tiny_chats(seed=0, count=40, exchanges=(1, 2, 3)):
    """Conversations of made-up words and of many lengths."""
    rng = random.Random(seed)
    return [
        [
            {"role": role, "content": " ".join(rng.choices(WORDS, k=rng.randint(1, 12)))}
            for role in ("user", "assistant") * rng.choice(exchanges)
        ]
        for _ in range(count)
    ]


def write_chats(path, chats=None):
    """A JSON Lines file with `messages`."""
    Path(path).write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats or tiny_chats()))
    return Path(path)


def write_audio(folder, seed=0, clips=3):
    """An audio folder of noisy tones, with made-up transcripts."""
    import numpy as np
    import soundfile

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    with open(folder / "metadata.csv", "w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["file_name", "text"])
        for clip in range(clips):
            tone = np.sin(np.arange(16000) * rng.uniform(0.05, 0.5)) * 0.3 + rng.normal(0, 0.05, 16000)
            soundfile.write(folder / f"{clip}.wav", tone, 16000)
            table.writerow([f"{clip}.wav", " ".join(rng.choice(WORDS, 4))])
    return folder


def tiny_config(arch="llama", **overrides):
    import transformers as t

    common = dict(vocab_size=256, bos_token_id=1, eos_token_id=2, initializer_range=0.05)
    decoder = dict(
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=POSITIONS,
    )
    experts = dict(decoder, num_local_experts=4, num_experts_per_tok=2)
    cls, own = {
        "llama": (t.LlamaConfig, dict(decoder, tie_word_embeddings=True)),
        "phi": (t.PhiConfig, decoder),
        "gemma2": (t.Gemma2Config, dict(decoder, head_dim=16, final_logit_softcapping=0.5)),
        "mixtral": (t.MixtralConfig, experts),
        "gpt_oss": (t.GptOssConfig, dict(experts, head_dim=16)),
        "llama4": (t.Llama4TextConfig, dict(experts, head_dim=16, intermediate_size_mlp=128)),
        "gpt2": (t.GPT2Config, dict(n_embd=64, n_layer=2, n_head=4, n_positions=POSITIONS)),
    }[arch]
    return cls(**{**common, **own, **overrides})


def tiny_model(folder, arch="llama", seed=0, chat_template=None, **config):
    """Writes a random model with a tokenizer. Llama's tokenizer adds a BOS token; the others' do not."""
    import torch
    import transformers as t
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    t.logging.disable_progress_bar()
    torch.manual_seed(seed)
    if arch == "whisper":
        return _tiny_whisper(Path(folder), config)
    t.AutoModelForCausalLM.from_config(tiny_config(arch, **config)).save_pretrained(folder)
    vocabulary = {word: index for index, word in enumerate(["<unk>", "<s>", "</s>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    if arch == "llama":
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special = dict(unk_token="<unk>", bos_token="<s>", eos_token="</s>", chat_template=chat_template)
    t.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    return Path(folder)


def _tiny_whisper(folder, overrides):
    import transformers as t
    from tokenizers import pre_tokenizers

    special = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|translate|>", "<|transcribe|>"]
    special += ["<|startoflm|>", "<|startofprev|>", "<|nospeech|>", "<|notimestamps|>"]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *special]
    ids = {token: index for index, token in enumerate(tokens)}
    end = ids["<|endoftext|>"]
    shared = dict(bos_token_id=end, eos_token_id=end, pad_token_id=end, decoder_start_token_id=end + 1)
    sizes = dict(d_model=64, encoder_ffn_dim=128, decoder_ffn_dim=128, encoder_layers=1, decoder_layers=1)
    sizes |= dict(encoder_attention_heads=2, decoder_attention_heads=2, max_target_positions=48, init_std=0.2)
    config = t.WhisperConfig(
        vocab_size=len(ids) + 1501, begin_suppress_tokens=None, **{**shared, **sizes, **overrides}
    )
    model = t.WhisperForConditionalGeneration(config)
    model.generation_config = t.GenerationConfig(
        **shared,
        max_length=48,
        is_multilingual=True,
        lang_to_id={"<|en|>": ids["<|en|>"]},
        task_to_id={task: ids[f"<|{task}|>"] for task in ("transcribe", "translate")},
        no_timestamps_token_id=ids["<|notimestamps|>"],
        max_initial_timestamp_index=50,
    )
    model.save_pretrained(folder)
    tokenizer = t.WhisperTokenizer(vocab=ids, merges=[], extra_special_tokens=special[1:])
    t.WhisperProcessor(t.WhisperFeatureExtractor(), tokenizer).save_pretrained(folder)
    (folder / "normalizer.json").write_text("{}")
    return folder


def tiny_trial(
    model_dir, data_path, calibration_path=None, device="cpu", eval=None, layers=None, template=None, **method
):
    """A trial, its data and its calibration data."""
    from quant.config import CalibrationConfig, DatasetConfig, EvalConfig, MethodConfig, ModelConfig
    from quant.config.trial import make_trial
    from quant.data import ChatData, load_calibration, load_data
    from quant.data.identity import data_inputs
    from quant.models.sources import resolve_model

    settings = EvalConfig(**({"window": 64, "max_tokens": 256} if eval is None else dict(eval)))
    dataset = DatasetConfig(name=Path(data_path).stem, path=str(data_path))
    data = load_data(dataset, settings.max_samples)
    source = calibration_path and CalibrationConfig(path=str(calibration_path), windows=8)
    calibration = source and load_calibration(dataset, source, data)
    given = ModelConfig(
        name=Path(model_dir).name, path=str(model_dir), gguf_template=template and str(template)
    )
    model = resolve_model(given)
    config = MethodConfig(**(method or {"method": "base"}))
    trial = make_trial(
        model,
        dataset,
        data.fingerprint,
        config,
        device=device,
        eval=settings,
        layers=layers,
        calibration=source,
        calibration_fingerprint=calibration and calibration.fingerprint,
        inputs=data_inputs(model, settings, data, calibration if config.calibrated else None),
        chats=isinstance(data, ChatData),
    )
    return trial, data, calibration
