"""Compares quantised weights and GGUF files with the `gguf` package and llama.cpp. It exits 1 if a check fails.

It takes the files of `bench/peers/llama_peer.py --files`, and an English text.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch
import transformers
from gannet_side import ask, command, gannet
from tiny_models import FOLDER as TINY

FILES = Path.home() / ".cache" / "gannet-bench"
MODELS = ["smollm2-bf16", "smollm2-q8_0", "smollm2-q4_0", "wide-q4_k_m"]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"]
MIXES = ["q4_0", "q8_0", "q4_k_m", "q5_k_m", "q6_k"]
WINDOW = 512
TEXTS = [
    "", " ", "   ", "\n\n\t x", " leading and trailing  ", "a" + " " * 37 + "b", "I'VE said: don't, we'll\r\nsee.", "12345678 3.14 1e-9",
    "naïve café — ½ ²", "日本語のテキスト、한국어", "नमस्ते привет", "🙂👩‍👩‍👧 x🚀",
    "def f(x):\n    return x**2  # so\n", "<|im_start|>user\nhi<s> a<s>b",
]  # fmt: skip
# What is checked, whether it holds, and its figures.
Checks = Iterator[tuple[str, bool, str]]


def llama(path: Path, **options: object) -> llama_cpp.Llama:
    cores = len(os.sched_getaffinity(0))
    return llama_cpp.Llama(str(path), n_ctx=WINDOW, n_threads=cores, n_threads_batch=cores, verbose=False, **options)


def logits(model: llama_cpp.Llama, tokens: list[int], first: int) -> np.ndarray:
    """Those after each of `tokens` from `first` on."""
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(model.ctx), False)
    batch = llama_cpp.llama_batch_init(len(tokens), 0, 1)
    batch.n_tokens = len(tokens)
    for at, token in enumerate(tokens):
        batch.token[at], batch.pos[at], batch.n_seq_id[at], batch.logits[at] = token, at, 1, at >= first
        batch.seq_id[at][0] = 0
    if llama_cpp.llama_decode(model.ctx, batch):
        raise SystemExit("llama.cpp failed")
    llama_cpp.llama_batch_free(batch)
    return np.ctypeslib.as_array(llama_cpp.llama_get_logits(model.ctx), (len(tokens) - first, model.n_vocab())).copy()


def their_perplexity(path: Path, args: argparse.Namespace) -> float:
    """As llama.cpp's own program measures it, for a model that starts a text with no token."""
    model = llama(path, flash_attn=True)
    tokens, losses = model.tokenize(args.text.read_bytes()), []
    for start in range(0, len(tokens) - WINDOW + 1, WINDOW)[: args.windows]:
        window = tokens[start : start + WINDOW]
        scores = torch.from_numpy(logits(model, window, WINDOW // 2)[:-1])
        losses.append(torch.nn.functional.cross_entropy(scores, torch.tensor(window[WINDOW // 2 + 1 :])).item())
    return float(np.exp(np.mean(losses)))


def formats(folder: Path, _: argparse.Namespace) -> Checks:
    """Random bytes, so every scale is tried, whether it is a number or not."""
    writer, blocks = gguf.GGUFWriter(folder / "in.gguf", "test"), {}
    for name in FORMATS:
        kind = gguf.GGMLQuantizationType[name]
        length, size = gguf.GGML_QUANT_SIZES[kind]
        blocks[name] = np.random.default_rng(0).integers(0, 256, (203, (768 + 3 * length) // length * size), np.uint8)
        writer.add_tensor(name, blocks[name], raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    ask({"kind": "blocks", "model": folder / "in.gguf", "copy": folder / "out.gguf", "arrays": folder / "floats.npz"})
    ours, written = np.load(folder / "floats.npz"), {x.name: x.data for x in gguf.GGUFReader(folder / "out.gguf").tensors}
    for name in FORMATS:
        with np.errstate(all="ignore"):
            theirs = gguf.dequantize(blocks[name], gguf.GGMLQuantizationType[name])
        same = (ours[name].view(np.uint32) == theirs.view(np.uint32)) | (np.isnan(ours[name]) & np.isnan(theirs))
        yield f"{name}: bits, and bytes written", bool(same.all()) and np.array_equal(written[name], blocks[name]), ""


def tokens(_: Path, args: argparse.Namespace) -> Checks:
    texts = [*TEXTS, args.text.read_text()]
    for path in [*(FILES / f"{name}.gguf" for name in MODELS), *args.vocabularies]:
        model, ours = llama(path, vocab_only=True), ask({"kind": "tokens", "model": path, "texts": texts})["tokens"]
        wrong = [text[:30] for text, own in zip(texts, ours) if own != model.tokenize(text.encode(), special=True)]
        yield f"{path.name}: tokens", not wrong, str(wrong or "")


def families(folder: Path, _: argparse.Namespace) -> Checks:
    """Each tiny model gives transformers' logits in llama.cpp, whose cache and attention have half floats."""
    for kind in ["gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma3_text"]:
        config = transformers.AutoConfig.from_pretrained(TINY / kind)
        # llama.cpp has no settings for these.
        config.update({"gemma3_text": {"query_pre_attn_scalar": 8}, "qwen2": {"head_dim": 4}}.get(kind, {}))
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        for parameter in model.parameters():
            parameter.detach().normal_(0.0, 0.7)
        model.save_pretrained(folder / kind)
        (folder / kind / "tokenizer.json").write_bytes((TINY / "tokenizer.json").read_bytes())
        ask({"kind": "save_gguf", "model": folder / kind, "copy": folder / f"{kind}.gguf"})
        loaded = llama(folder / f"{kind}.gguf")
        text = list(range(40, 40 + min(20, llama_cpp.llama_model_n_ctx_train(loaded.model))))
        expected = model(torch.tensor([text])).logits[0].detach().numpy()
        error = np.abs(logits(loaded, text, 0) - expected).max() / np.abs(expected).max()
        yield f"{kind}: our file in llama.cpp", error < 0.01, f"{error:.1e}"


def perplexities(_: Path, args: argparse.Namespace) -> Checks:
    for path in (FILES / f"{name}.gguf" for name in MODELS[:3]):
        limit = ["--windows", args.windows] if args.windows else []
        ours, theirs = float(gannet("perplexity", path, args.text, *limit).split()[-1]), their_perplexity(path, args)
        yield f"{path.name}: perplexity", ours <= 1.01 * theirs, f"{ours:.3f} against {theirs:.3f}"


def quantisers(folder: Path, args: argparse.Namespace) -> Checks:
    """Few of SmolLM2's rows are whole blocks of 256, and all of DistilGPT2's."""
    ask({"kind": "save_gguf", "model": "distilbert/distilgpt2", "copy": folder / "distilgpt2.gguf"})
    for model, floats in ((SMOLLM2, FILES / "smollm2.gguf"), ("distilbert/distilgpt2", folder / "distilgpt2.gguf")):
        for mix in MIXES:
            paths, options = [folder / f"{side}.gguf" for side in ("ours", "theirs")], llama_cpp.llama_model_quantize_default_params()
            gannet("quantize", model, "--format", mix, "--out", paths[0])
            options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{mix.upper()}")
            llama_cpp.llama_model_quantize(bytes(floats), bytes(paths[1]), options)
            (ours, theirs), sizes = (their_perplexity(path, args) for path in paths), [path.stat().st_size for path in paths]
            is_good = ours <= 1.01 * theirs and sizes[0] <= 1.01 * sizes[1]
            yield f"{model} as {mix}", is_good, f"{ours:.3f} against {theirs:.3f}, in {sizes[0] / sizes[1]:.3f} of the bytes"
            paths[0].unlink()


def memory(_: Path, args: argparse.Namespace) -> Checks:
    """The peak of a prompt of some 250 tokens and 32 more, whose cache has room for 512."""
    for path in (FILES / f"{name}.gguf" for name in MODELS):
        arguments = ["generate", str(path), "--prompt", args.text.read_text()[:800], "--tokens", "32"]
        timed = subprocess.run(["/usr/bin/time", "-f", "%M", *command("gannet"), *arguments], capture_output=True, check=True)
        cache = WINDOW * 2 * 4 * (8 * 512 if "wide" in path.name else 30 * 192)
        peak, limit = int(timed.stderr.split()[-1]) / 1024, (1.15 * path.stat().st_size + cache) / 2**20 + 100
        yield f"{path.name}: memory", peak <= limit, f"{peak:.0f} MiB of {limit:.0f}"


def adapters(folder: Path, args: argparse.Namespace) -> Checks:
    losses = []
    for number, model in enumerate([SMOLLM2, FILES / "smollm2-q4_0.gguf"]):
        request = {"kind": "finetune", "model": model, "data": args.text, "steps": 40, "length": 128}
        answer = ask(request | {"before": folder / f"before{number}", "after": folder / f"after{number}"})
        losses.append((answer["first_held_out"], answer["held_out"]))
    floats, quantised = (before - after for before, after in losses)
    yield "LoRA on q4_0", quantised >= 0.9 * floats > 0, ", ".join(f"{before:.3f} to {after:.3f}" for before, after in losses)


PARTS: list[Callable[[Path, argparse.Namespace], Checks]] = [formats, tokens, families, perplexities, quantisers, memory, adapters]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, help="of the text, for each perplexity [default: all]")
    parser.add_argument("--vocabularies", type=Path, nargs="*", default=[], help="further GGUF files whose tokens to compare")
    parser.add_argument("--only", nargs="*", choices=[part.__name__ for part in PARTS])
    args, failures = parser.parse_args(), 0
    transformers.logging.disable_progress_bar()
    for part in (part for part in PARTS if not args.only or part.__name__ in args.only):
        with tempfile.TemporaryDirectory() as folder:
            for name, holds, figures in part(Path(folder), args):
                print(f"{'ok    ' if holds else 'FAILED'} {name}  {figures}", flush=True)
                failures += not holds
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
