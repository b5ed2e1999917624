"""Checks that a LoRA fine-tune of SmolLM2 follows PEFT's losses for 20 steps from the same adapters, and that PEFT and
transformers load its result. It prints how many times as fast gannet's steps are, in f32.

Give it a text file to train on that too, after its own conversations.
"""

import json
import math
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from gannet_side import ask
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, BATCH, LENGTH, RATE, TOLERANCE = 20, 4, 128, 2e-4, 1e-3
# The tokens, and the label of each, which is -100 where it does not count.
Example = tuple[list[int], list[int]]


def conversations(path: Path, tokenizer: Any) -> list[Example]:
    """Writes some with one or two made-up questions each."""
    examples, lines = [], []
    for _ in range(100):
        messages = []
        for _ in range(random.randint(1, 2)):
            count, bird = random.randint(2, 99), random.choice(["gannets", "herons", "puffins", "arctic terns"])
            messages.append({"role": "user", "content": f"I saw {count} {bird}. What do I write down?"})
            messages.append(
                {
                    "role": "assistant",
                    "content": f"Log: {bird.upper()} x {count}." + " Well done!" * random.randint(0, 2),
                }
            )
        lines.append(json.dumps({"messages": messages}) + "\n")
        tokens = tokenizer.apply_chat_template(messages, return_dict=False)
        labels = [-100] * len(tokens)
        for reply in range(1, len(messages), 2):
            start = len(tokenizer.apply_chat_template(messages[:reply], add_generation_prompt=True, return_dict=False))
            end = tokens.index(tokenizer.eos_token_id, start) + 1
            labels[start:end] = tokens[start:end]
        examples.append((tokens, labels))
    path.write_text("".join(lines))
    return examples


def windows(path: Path, tokenizer: Any) -> list[Example]:
    tokens = tokenizer(path.read_text()).input_ids
    return [(tokens[start : start + LENGTH + 1],) * 2 for start in range(0, len(tokens) - 1, LENGTH)]


def loss_of(model: Any, examples: list[Example]) -> torch.Tensor:
    longest = max(len(tokens) for tokens, _ in examples)
    inputs = torch.tensor([tokens + [0] * (longest - len(tokens)) for tokens, _ in examples])
    labels = torch.tensor([labels + [-100] * (longest - len(labels)) for _, labels in examples])
    logits = model(input_ids=inputs[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())


def agrees(data: Path, examples: list[Example], folder: Path) -> bool:
    before, after = folder / f"{data.stem}-before", folder / f"{data.stem}-after"
    ours = ask(
        {
            "kind": "finetune",
            "model": MODEL,
            "data": data,
            "steps": STEPS,
            "length": LENGTH,
            "before": before,
            "after": after,
        }
    )

    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), before, is_trainable=True
    ).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, weight_decay=0.0, fused=True)
    warm_up = STEPS // 20
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (STEPS - step) / (STEPS - warm_up)))
    losses, start = [], time.perf_counter()
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = loss_of(model, examples[step * BATCH :][:BATCH])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    seconds = time.perf_counter() - start

    with torch.no_grad():
        held_out = examples[-min(64, math.ceil(len(examples) / 10)) :]
        loaded = loss_of(AutoModelForCausalLM.from_pretrained(after, dtype=torch.float32).eval(), held_out).item()
    errors = [max(abs(a - b) for a, b in zip(losses, ours["losses"], strict=True)), abs(loaded - ours["held_out"])]
    passed = max(errors) <= TOLERANCE
    print(
        "ok  " if passed else "FAIL",
        f"{data.name}: loss {losses[0]:.3f} to {losses[-1]:.3f}, within {errors[0]:.1e};",
        end=" ",
    )
    own = sum(ours["seconds"])
    print(f"held out within {errors[1]:.1e}; {own:.1f} s against {seconds:.1f} s, {seconds / own:.2f} times as fast")
    return passed


def main() -> None:
    random.seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        results = [agrees(folder / "chats.jsonl", conversations(folder / "chats.jsonl", tokenizer), folder)]
        results += [agrees(Path(text), windows(Path(text), tokenizer), folder) for text in sys.argv[1:]]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
