"""Writes the tiny random models that the tests of `gannet::models` load, each with the outputs that transformers gives."""

import json
import shutil
from typing import Any

import torch
import transformers
from gannet_side import ROOT
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig

FOLDER = ROOT / "crates/gannet-cli/tests/suite/tiny"
SPECIAL = ["<|end|>", "<|start|>", "<|pad|>"]
VOCABULARY = 256 + len(SPECIAL)
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 1024,
}
ENDS = {"bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 2}
LLAMA = SIZES | ENDS | {"intermediate_size": 12, "num_key_value_heads": 1, "head_dim": 8}
BERT = SIZES | {"intermediate_size": 12, "max_position_embeddings": 40, "num_labels": 3, "pad_token_id": 2}
FIRST = {"original_max_position_embeddings": 8, "factor": 4.0, "rope_theta": 50.0}
WHISPER = {
    "vocab_size": VOCABULARY + 32,
    "d_model": 8,
    "num_mel_bins": 4,
    "max_source_positions": 25,
    "max_target_positions": 12,
} | ENDS
WHISPER |= {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 12))
}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt2": ("GPT2LMHeadModel", SIZES | ENDS | {"max_position_embeddings": 128}),
    "llama": (
        "LlamaForCausalLM",
        LLAMA | {"rope_parameters": FIRST | {"rope_type": "llama3", "low_freq_factor": 0.2, "high_freq_factor": 1.0}},
    ),
    "mistral": (
        "MistralForCausalLM",
        LLAMA
        | {
            "sliding_window": 3,
            "max_position_embeddings": 8,
            "rope_parameters": {"rope_type": "dynamic", "factor": 200.0},
        },
    ),
    "qwen2": (
        "Qwen2ForCausalLM",
        LLAMA | {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "linear", "factor": 3.0}},
    ),
    "qwen3": (
        "Qwen3ForCausalLM",
        LLAMA | {"tie_word_embeddings": True, "rope_parameters": FIRST | {"rope_type": "yarn"}},
    ),
    "gemma3_text": (
        "Gemma3ForCausalLM",
        LLAMA | {"sliding_window": 4, "sliding_window_pattern": 2, "query_pre_attn_scalar": 5},
    ),
    "bert": ("BertForSequenceClassification", BERT),
    "roberta": ("RobertaForMaskedLM", BERT),
    "distilbert": ("DistilBertForTokenClassification", BERT | {"hidden_dim": 12}),
    "whisper": (
        "WhisperForConditionalGeneration",
        WHISPER | {"decoder_start_token_id": 1, "begin_suppress_tokens": None},
    ),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 2, "hidden_sizes": [4, 8], "depths": [1, 1], "num_labels": 3},
    ),
    "vit": ("ViTForImageClassification", BERT | {"image_size": 8, "patch_size": 4}),
}


def inputs_of(kind: str) -> dict[str, torch.Tensor]:
    tokens = torch.randint(len(SPECIAL), VOCABULARY, (2, 10))
    if kind in ("resnet", "vit"):
        return {"pixel_values": torch.randn(2, 3, 8, 8)}
    if kind == "whisper":
        return {"input_features": torch.randn(2, 4, 50), "decoder_input_ids": tokens}
    if "bert" in kind:
        tokens[1, 6:] = 2
        return {"input_ids": tokens, "attention_mask": tokens != 2}
    return {"input_ids": tokens}


def main() -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    shutil.rmtree(FOLDER, ignore_errors=True)
    for kind, (name, settings) in MODELS.items():
        model = getattr(transformers, name)(AutoConfig.for_model(kind, **settings)).eval()
        for parameter in model.parameters():
            parameter.normal_(0.0, 0.7)
        model.half().save_pretrained(FOLDER / kind)
        (FOLDER / kind / "generation_config.json").unlink(missing_ok=True)
        (FOLDER / kind / "config.json").write_text(
            json.dumps(json.loads((FOLDER / kind / "config.json").read_text())) + "\n"
        )
        inputs = inputs_of(kind)
        logits = type(model).from_pretrained(FOLDER / kind, dtype=torch.float32).eval()(**inputs).logits
        # A few of the tokens' logits tell as much as all.
        save_file(inputs | {"logits": logits[..., :8].contiguous()}, FOLDER / kind / "expected.safetensors")
    tokens = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(FOLDER / "tokenizer.json"), pretty=False)


if __name__ == "__main__":
    main()
