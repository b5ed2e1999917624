"""Checks that gannet's pretrained models give the outputs of transformers, timm and sentence-transformers within 1e-3 in f32,
and the same tokens and texts. Real models are used where they can be downloaded, and tiny random ones for other settings.

Name some of `language`, `encoder`, `embedder`, `image` and `speech`, or none for all. It needs `requirements.txt` and the
program `espeak-ng`, and downloads about 3 GB the first time.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import timm
import torch
import transformers
from gannet_side import ask
from huggingface_hub import hf_hub_download
from PIL import Image
from scipy.signal import resample_poly
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageClassification, AutoTokenizer

TOLERANCE = 1e-3
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The northern gannet is the largest seabird of the North Atlantic, and it hunts by",
    "Short.",
    "Ünï çödé 日本語,\n  and\tspaces ",
]
TURNS = [
    ("system", "Be brief."),
    ("user", "Name a seabird."),
    ("assistant", "The gannet."),
    ("user", "Where does it live?"),
]
CHATS = [[{"role": role, "content": content} for role, content in turns] for turns in (TURNS, TURNS[1:2])]
Tensors = dict[str, Tensor]
# A request, its arrays, and the arrays and further answers that are expected.
Case = tuple[dict[str, Any], Tensors, Tensors, dict[str, Any]]


def randomised(model: Any, deviation: float = 0.2) -> Any:
    for parameter in model.parameters():
        parameter.normal_(0.0, deviation)
    return model.eval()


def language_case(name: str, tokens: Tensor, count: int) -> Case:
    def load() -> Any:
        # Dynamic rotary scaling remembers the longest text that a model has met.
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()

    model, tokenizer, half = load(), AutoTokenizer.from_pretrained(name), tokens.shape[1] // 2
    cache, steps = None, []
    for part in [tokens[:, :half], *tokens[:, half:].split(1, 1)]:
        output = model(part, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        steps.append(output.logits[:, -1])
    arrays = {"logits": model(tokens).logits, "cached_logits": torch.stack(steps, 1)}
    chats = CHATS if tokenizer.chat_template else []
    chat_tokens: list[Any] = [
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats
    ]
    greedy = []
    for prompt in [tokenizer(text).input_ids for text in TEXTS] + chat_tokens:
        model, ids = load() if "dynamic" in name else model, torch.tensor([prompt])
        greedy.append(
            model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count)[
                0, len(prompt) :
            ].tolist()
        )
    request = {
        "kind": "language",
        "model": name,
        "texts": TEXTS,
        "chats": [{"messages": chat} for chat in chats],
        "count": count,
    }
    return request, {"tokens": tokens}, arrays, {"alone": greedy, "together": greedy, "chat_tokens": chat_tokens}


def language(folder: Path) -> Iterator[Case]:
    for name in ("distilbert/distilgpt2", SMOLLM2):
        yield language_case(name, AutoTokenizer.from_pretrained(name)(TEXTS[0], return_tensors="pt").input_ids, 32)

    first = {"original_max_position_embeddings": 16, "factor": 8.0}
    yarn = {"rope_type": "yarn", "rope_theta": 50.0} | first
    slides = {"sliding_window": 5}
    by_kind = {
        "full_attention": {"rope_type": "linear", "factor": 8.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
    }
    settings: dict[str, dict[str, Any]] = {
        "gpt2": {"n_inner": 48, "activation_function": "gelu", "tie_word_embeddings": False},
        "llama linear": {
            "rope_parameters": {"rope_type": "linear", "factor": 2.0},
            "attention_bias": True,
            "mlp_bias": True,
        },
        "llama llama3": {
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 500.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
            }
            | first
        },
        "llama dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 8.0}, "max_position_embeddings": 16},
        "llama yarn": {"rope_parameters": yarn, "max_position_embeddings": 128},
        "llama yarn-tuned": {
            "rope_parameters": yarn
            | {"beta_fast": 2.0, "beta_slow": 0.5, "truncate": False, "mscale": 1.0, "mscale_all_dim": 0.7}
        },
        "mistral": slides,
        "qwen2": slides | {"tie_word_embeddings": True, "use_sliding_window": True, "max_window_layers": 1},
        "qwen3": {"rope_parameters": yarn | {"attention_factor": 1.3}},
        "gemma3_text": slides | {"sliding_window_pattern": 2, "query_pre_attn_scalar": 12, "rope_parameters": by_kind},
        "gemma3_text capped": slides | {"final_logit_softcapping": 2.0},
    }
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    for name, own in settings.items():
        sizes = {"vocab_size": len(tokenizer), "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
        if name != "gpt2":
            sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16}
        config = AutoConfig.for_model(name.split()[0], **sizes, **own, bos_token_id=1, eos_token_id=2)
        path = folder / f"tiny {name}"
        randomised(AutoModelForCausalLM.from_config(config), 0.3).half().save_pretrained(path, max_shard_size="1MB")
        tokenizer.save_pretrained(path)
        yield language_case(str(path), torch.randint(len(tokenizer), (2, 24)), 12)


def encoder_case(name: str) -> Case:
    model = (
        getattr(transformers, (AutoConfig.from_pretrained(name).architectures or [""])[0]).from_pretrained(name).eval()
    )
    pairs = [[TEXTS[1], TEXTS[2]], [TEXTS[0], TEXTS[0]], ["Who?", "A bird."]]
    batch = AutoTokenizer.from_pretrained(name)(
        *zip(*pairs), padding=True, truncation=True, max_length=24, return_tensors="pt"
    )
    if model.config.model_type == "distilbert":
        batch.pop("token_type_ids", None)
    output = model(**batch)
    result = torch.stack([output.start_logits, output.end_logits], -1) if "start_logits" in output else output[0]
    return {"kind": "encoder", "model": name, "pairs": pairs}, {}, {"output": result, "tokens": batch.input_ids}, {}


def encoder(folder: Path) -> Iterator[Case]:
    real = [
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "dslim/bert-base-NER",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
    ]
    real += [
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "distilbert/distilbert-base-cased-distilled-squad",
    ]
    yield from map(encoder_case, real)
    for family, relative in (("Bert", real[0]), ("Roberta", real[1]), ("DistilBert", real[4])):
        sizes = (
            {"dim": 32, "hidden_dim": 48} if family == "DistilBert" else {"hidden_size": 32, "intermediate_size": 48}
        )
        config = AutoConfig.from_pretrained(relative, **sizes, num_hidden_layers=2, num_attention_heads=4)
        for head in (
            "Model",
            "ForMaskedLM",
            "ForSequenceClassification",
            "ForTokenClassification",
            "ForQuestionAnswering",
        ):
            path = folder / f"tiny {family}{head}"
            randomised(getattr(transformers, family + head)(config)).save_pretrained(path)
            AutoTokenizer.from_pretrained(relative).save_pretrained(path)
            yield encoder_case(str(path))


def embedder(folder: Path) -> Iterator[Case]:
    names = ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2", str(folder / "every pooling")]
    ways = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    parts = [modules.Transformer(names[0], max_seq_length=20), modules.Pooling(384, ways), modules.Dense(6 * 384, 16)]
    SentenceTransformer(modules=parts, prompts={"query": "query: "}, default_prompt_name="query", device="cpu").save(
        names[2]
    )
    texts = [*TEXTS, "", "very " * 600]
    for name in names:
        vectors = SentenceTransformer(name, device="cpu").encode(texts, convert_to_tensor=True)
        yield {"kind": "embedder", "model": name, "texts": texts}, {}, {"vectors": vectors}, {}


def image(folder: Path) -> Iterator[Case]:
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 53, 3), np.uint8)).resize(
        (531, 400), Image.Resampling.BICUBIC
    )
    tiny = folder / "tiny resnet"
    sizes = {
        "embedding_size": 8,
        "hidden_sizes": [8, 16],
        "depths": [1, 2],
        "layer_type": "basic",
        "downsample_in_first_stage": True,
    }
    randomised(AutoModelForImageClassification.from_config(AutoConfig.for_model("resnet", **sizes))).save_pretrained(
        tiny
    )
    shutil.copy(hf_hub_download("microsoft/resnet-50", "preprocessor_config.json"), tiny)
    for name in (
        "timm/resnet18.a1_in1k",
        "timm/resnet50.a1_in1k",
        "microsoft/resnet-50",
        "google/vit-base-patch16-224",
        str(tiny),
    ):
        if name.startswith("timm"):
            model: Any = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
            prepared = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(picture)  # type: ignore[attr-defined, no-untyped-call]
            logits = model(prepared[None])
        else:
            prepared = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")(
                picture, return_tensors="pt"
            ).pixel_values[0]
            logits = AutoModelForImageClassification.from_pretrained(name).eval()(prepared[None]).logits
        inputs = {"picture": torch.tensor(np.array(picture)), "pixels": prepared[None]}
        yield {"kind": "image", "model": name}, inputs, {"prepared": prepared, "logits": logits}, {}


def speech(folder: Path) -> Iterator[Case]:
    name = "openai/whisper-tiny"
    model: Any = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
    processor = transformers.WhisperProcessor.from_pretrained(name)
    sentence = "The quick brown fox jumps over the lazy dog."
    story = " ".join(
        f"On {day} we walked to the harbour, watched the boats come in, and talked about the weather until it was dark."
        for day in (
            "Monday",
            "Tuesday",
            "Wednesday",
            "Thursday",
            "Friday",
            "Saturday",
            "Sunday",
            "the first of May",
            "the last day",
        )
    )
    for title, voice, text in (
        ("sentence", "en-us", sentence),
        ("story", "en-us", story),
        ("German", "de", "Guten Morgen, wie geht es dir heute?"),
    ):
        path = folder / f"{title}.wav"
        subprocess.run(["espeak-ng", "-v", voice, "-s", "140", "-w", path, text], check=True)
        samples, rate = soundfile.read(path)
        samples = resample_poly(samples, 16000, rate).astype(np.float32)
        soundfile.write(path, samples, 16000, "FLOAT")
        is_long = len(samples) > 30 * 16000
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        inputs = processor(samples, sampling_rate=16000, return_tensors="pt", return_attention_mask=True, **whole)
        output = model.generate(**inputs, return_timestamps=is_long, return_segments=True)
        expected: dict[str, Any] = {"text": processor.decode(output["sequences"][0], skip_special_tokens=True).strip()}
        expected["starts"] = [round(100 * segment["start"].item()) for segment in output["segments"][0]]
        given = {
            "window": inputs.input_features[..., :3000],
            "tokens": torch.tensor([[50258, 50259, 50359, 50363, 440]]),
        }
        arrays = {
            "features": inputs.input_features[0],
            "logits": model(given["window"], decoder_input_ids=given["tokens"]).logits,
        }
        print(f"     {len(samples) / 16000:.0f} s: {expected['text']}")
        yield {"kind": "speech", "model": name, "audio": path}, given, arrays, expected


def distance(key: str, ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape:
        return float("inf")
    # Pillow resizes with weights in fixed point, so a few pixels are rounded the other way.
    return float((ours - theirs).abs().mean() if key == "prepared" else (ours - theirs).abs().max())


def agrees(case: Case, folder: Path) -> bool:
    request, inputs, arrays, expected = case
    given: dict[str, Any] = {key: value.numpy() for key, value in inputs.items()}
    np.savez(folder / "arrays.npz", **given)
    try:
        answer = ask(request | {"arrays": folder / "arrays.npz"})
    except RuntimeError as error:
        print("FAIL", error)
        return False
    with np.load(folder / "arrays.npz") as file:
        errors = {key: distance(key, torch.from_numpy(file[key]), theirs) for key, theirs in arrays.items()}
    differences = [
        f"\n  {key}: {answer[key]!r}, not {value!r}" for key, value in expected.items() if answer[key] != value
    ]
    passed = all(error <= TOLERANCE for error in errors.values()) and not differences
    figures = [f"{key} {error:.1e}" for key, error in errors.items()]
    print("ok  " if passed else "FAIL", Path(request["model"]).name, *figures, *differences, flush=True)
    return passed


def main() -> None:
    families: dict[str, Callable[[Path], Iterator[Case]]] = {
        cases.__name__: cases for cases in (language, encoder, embedder, image, speech)
    }
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        results = [agrees(case, folder) for family in sys.argv[1:] or families for case in families[family](folder)]
    print(f"passed {sum(results)} of {len(results)}")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
