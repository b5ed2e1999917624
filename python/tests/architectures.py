"""Small, random models of timm and transformers. Each builder gives a model and a function that makes a batch for it."""

import timm
import torch
import transformers

VOCABULARY, LENGTH, BATCH, WIDTH, HIDDEN = 512, 48, 4, 256, 512
BERT_SIZES = dict(hidden_size=WIDTH, num_hidden_layers=2, num_attention_heads=4, intermediate_size=HIDDEN)
LLAMA_SIZES = dict(BERT_SIZES, num_key_value_heads=2, head_dim=64, use_cache=False)
BART_SIZES = dict(
    d_model=WIDTH,
    encoder_layers=1,
    decoder_layers=1,
    encoder_attention_heads=4,
    decoder_attention_heads=4,
    encoder_ffn_dim=HIDDEN,
    decoder_ffn_dim=HIDDEN,
    use_cache=False,
)
SPECIAL_TOKENS = dict(vocab_size=VOCABULARY, pad_token_id=1, bos_token_id=0, eos_token_id=2)


def images(name, size=64, **options):
    def batch():
        return {"x": torch.randn(2 * BATCH, 3, size, size)}

    return lambda: (timm.create_model(name, num_classes=10, **options), batch)


def in_f64(build):
    """For deep nets of ReLUs: in f32, a rounding that moves one across 0 changes a gradient by more than the tolerance."""

    def build_wider():
        model, batch = build()
        return model.double(), lambda: {name: tensor.double() for name, tensor in batch().items()}

    return build_wider


def tokens():
    return torch.randint(3, VOCABULARY, (BATCH, LENGTH))


def padded():
    lengths = torch.tensor([[LENGTH - 5 * row] for row in range(BATCH)])
    return {"input_ids": tokens(), "attention_mask": (torch.arange(LENGTH) < lengths).long()}


def translation():
    return padded() | {"decoder_input_ids": tokens()}


def speech():
    return {"input_features": torch.randn(BATCH, 80, 128), "decoder_input_ids": tokens()}


def hub(kind, auto, batch=padded, **options):
    def build():
        config = transformers.AutoConfig.for_model(kind, **SPECIAL_TOKENS, **options)
        return getattr(transformers, f"AutoModelFor{auto}").from_config(config), batch

    return build


TWENTY = {
    "resnet": images("resnet10t"),
    "resnext": images("resnext26ts"),
    "vgg": images("vgg11", 32, mlp_ratio=1 / 16),
    "densenet": images("densenet121", block_config=(2, 2, 2, 2)),
    "mobilenet_v3": images("mobilenetv3_small_050"),
    "efficientnet": images("test_efficientnet"),
    "convnext": images("convnext_atto", depths=(1, 1, 2, 1)),
    "vit": images("vit_tiny_patch16_224", img_size=64, depth=2),
    "swin": images("swin_tiny_patch4_window7_224", img_size=64, window_size=4, depths=(2, 2), num_heads=(3, 6), drop_path_rate=0.1),
    "mixer": images("mixer_s16_224", img_size=64),
    "bert": hub("bert", "MaskedLM", **BERT_SIZES),
    "distilbert": hub("distilbert", "SequenceClassification", dim=WIDTH, n_layers=2, n_heads=4, hidden_dim=HIDDEN),
    "gpt2": hub("gpt2", "CausalLM", n_embd=WIDTH, n_layer=2, n_head=4, use_cache=False),
    "llama": hub("llama", "CausalLM", **LLAMA_SIZES),
    "qwen3": hub("qwen3", "CausalLM", **LLAMA_SIZES),
    "gemma2": hub("gemma2", "CausalLM", sliding_window=16, **LLAMA_SIZES),
    "gpt_neox": hub("gpt_neox", "CausalLM", use_cache=False, **BERT_SIZES),
    "t5": hub("t5", "Seq2SeqLM", translation, d_model=WIDTH, d_ff=HIDDEN, num_layers=2, num_heads=4, use_cache=False),
    "bart": hub("bart", "Seq2SeqLM", translation, **BART_SIZES),
    "whisper": hub("whisper", "SpeechSeq2Seq", speech, max_source_positions=64, decoder_start_token_id=0, **BART_SIZES),
}
# These are kept apart, to check a release.
OTHERS = {
    "regnet": images("regnety_002"),
    "resnet_v2_group_norm": in_f64(images("resnetv2_50d_gn", layers=[1, 1, 1, 1])),
    "nfnet": images("test_nfnet"),
    "ghostnet": in_f64(images("ghostnet_050")),
    "poolformer": images("poolformer_s12", 32),
    "beit": images("beit_base_patch16_224", img_size=64, depth=1),
    "roberta": hub("roberta", "MaskedLM", **BERT_SIZES),
    "albert": hub("albert", "MaskedLM", **BERT_SIZES),
    "deberta": hub("deberta-v2", "MaskedLM", relative_attention=True, pos_att_type=["p2c", "c2p"], **BERT_SIZES),
    "mistral": hub("mistral", "CausalLM", sliding_window=16, **LLAMA_SIZES),
    "phi": hub("phi", "CausalLM", use_cache=False, **BERT_SIZES),
    "bloom": hub("bloom", "CausalLM", hidden_size=WIDTH, n_layer=2, n_head=4, use_cache=False),
}
