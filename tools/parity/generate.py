"""Checks that `gannet generate` prints transformers' greedy text for tiny random models with random settings.

Give it the path of the built `gannet` command.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

CASES, VOCABULARY = 300, 24
SPECIAL = ["<unk>", "<s>", "</s>"]
Settings = dict[str, Any]

LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 50.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 50.0}
ROTARY: list[Settings] = [
    {},
    {"rope_scaling": {}, "rope_parameters": LINEAR},
    {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_parameters": LINEAR},
    {"rope_parameters": LLAMA3, "max_position_embeddings": 32},
    {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}, "original_max_position_embeddings": 16},
]
SCALES: list[Settings] = [{}, {"scale_attn_weights": False}, {"scale_attn_by_inverse_layer_idx": True}, {"num_attention_heads": 4}]
GENERATION: Settings = {
    "bos_token_id": 0,
    "eos_token_id": [2, 5, 9],
    "repetition_penalty": 1.7,
    "no_repeat_ngram_size": 2,
    "min_length": 6,
    "min_new_tokens": 4,
    "max_new_tokens": 9,
    "bad_words_ids": [[2], [4], [3, 3], [6, 7], [7, 7, 7]],
    "suppress_tokens": [8, 11],
    "begin_suppress_tokens": [3, 5, 6, 7],
}


def some(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if random.random() < 0.3}


def write_tokenizer(folder: Path, model_type: str) -> None:
    """Each has the bytes of 日, with which a random model makes stray bytes and cut-off characters."""
    byte_level = model_type in ("gpt2", "qwen2")
    own = ["Ġ", "Ċ", "æ", "Ĺ", "¥"] if byte_level else ["▁", "<0x0A>", "<0xE6>", "<0x97>", "<0xA5>"]
    tokens = [*SPECIAL, *own, *"abcdefghijkl<>"]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, [], byte_fallback=not byte_level))
    if byte_level:
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    if model_type == "qwen2":
        words = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    kind = random.choice(["PreTrainedTokenizerFast", "GPT2Tokenizer" if byte_level else "LlamaTokenizer"])
    config = {"tokenizer_class": kind, "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
    listed = {str(number): {"content": token, "special": True} for number, token in enumerate(SPECIAL)}
    added = {"added_tokens_decoder": listed | {str(len(tokens)): {"content": "<a>", "normalized": False}}}
    options = {"legacy": True, "add_prefix_space": random.random() < 0.5, "add_bos_token": True, "pad_token": "l"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | some(options | added)))


def write_model(folder: Path) -> None:
    kind = random.choice(["gpt2", "llama", "mistral", "qwen2"])
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 16, "num_key_value_heads": 1}
    config = AutoConfig.for_model(kind, **sizes, bos_token_id=1, eos_token_id=2, tie_word_embeddings=random.random() < 0.5)
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.normal_(0.0, 0.5)
    model.save_pretrained(folder)
    if random.random() < 0.5:
        weights = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
        save_file(weights | {"lm_head.weight": torch.randn(VOCABULARY, 16)}, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text()) | random.choice(SCALES if kind == "gpt2" else ROTARY)
    generation = {"do_sample": False, "bos_token_id": 1, "max_length": 24} | some(GENERATION)
    (folder / "generation_config.json").unlink()
    if random.random() < 0.5:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    else:
        settings |= generation
    (folder / "config.json").write_text(json.dumps(settings))
    write_tokenizer(folder, kind)


def agrees(command: str, folder: Path) -> bool:
    prompt = random.choice(["", "a", " ab", "a b\nc", "日a", "a<a>b", "a</s>b"])
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model: Any = AutoModelForCausalLM.from_pretrained(folder)
    inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False) if prompt else {}
    tokens = model.generate(**inputs)[0]
    # gannet shows the prompt as it was typed.
    start = str(tokenizer.decode(inputs["input_ids"][0], skip_special_tokens=True)) if prompt else ""
    expected = prompt + str(tokenizer.decode(tokens, skip_special_tokens=True)).removeprefix(start) + "\n"
    run = subprocess.run([command, "generate", folder, "--prompt", prompt], capture_output=True, text=True)
    if run.stdout != expected:
        print(f"FAIL {folder.name} on {prompt!r}: {run.stdout!r}, not {expected!r} {run.stderr}")
    return run.stdout == expected


def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    passed = 0
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(CASES):
            folder = Path(scratch, str(number))
            write_model(folder)
            passed += agrees(sys.argv[1], folder)
    print(f"passed {passed} of {CASES}")
    sys.exit(passed < CASES)


if __name__ == "__main__":
    main()
