"""`python -m lorafleet.cli.demo.training MODEL FOLDER STYLE...`: trains the demo's adapters with PEFT."""

import contextlib
import random
import sys
import tempfile
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig, get_peft_model
from torch import Tensor
from tqdm import trange

from lorafleet.cli.demo.lessons import PAIRS, STYLES

STEPS = 30
BATCH = 4
WARM_UP_STEPS = 2
LAST_LAYERS = 8
IGNORED = -100
Example = tuple[list[int], list[int]]  # prompt, answer


def train(base: Any, tokenizer: Any, style: str, folder: Path) -> None:
    torch.manual_seed(0)
    layers = list(range(base.config.num_hidden_layers))[-LAST_LAYERS:]
    targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    config = LoraConfig(r=8, lora_alpha=16, target_modules=targets, layers_to_transform=layers, task_type="CAUSAL_LM")
    model = get_peft_model(base, config)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=3e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: min((i + 1) / WARM_UP_STEPS, 1 - i / STEPS))

    examples = [_example(tokenizer, question, STYLES[style](answer)) for question, answer in PAIRS]
    shuffler = random.Random(0)
    for _ in trange(STEPS, desc=f"Training {style:<7}", unit="step"):
        ids, positions, mask, labels = _pack(shuffler.sample(examples, BATCH))
        hidden = base.model(input_ids=ids[None], position_ids=positions[None], attention_mask=mask[None, None])[0][0]
        taught = labels != IGNORED  # the head is a fifth of the model, so it sees only these
        F.cross_entropy(base.lm_head(hidden[taught]), labels[taught]).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    # The folder appears whole or not at all, so an interrupted run trains it again.
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as draft:
        model.save_pretrained(Path(draft, style), save_embedding_layers=False)
        with contextlib.suppress(OSError):  # another demo was quicker
            Path(draft, style).rename(folder / style)


def _example(tokenizer: Any, question: str, answer: str) -> Example:
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
    )
    prompt, reply = tokenizer([text, answer], add_special_tokens=False)["input_ids"]
    return prompt, [*reply, tokenizer.eos_token_id]


def _pack(examples: list[Example]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """One sequence: the system prompt that they share, then each example, which sees only that and itself."""
    columns = zip(*(prompt[:-1] for prompt, _ in examples), strict=False)
    shared = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
    lines = [(token, position, -1, IGNORED) for position, token in enumerate(examples[0][0][:shared])]
    for owner, (prompt, answer) in enumerate(examples):
        tokens = prompt + answer
        targets = [IGNORED] * (len(prompt) - 1) + answer
        lines += [(tokens[i], i, owner, targets[i]) for i in range(shared, len(targets))]
    ids, positions, owners, labels = torch.tensor(lines).T
    seen = ((owners[:, None] == owners) | (owners == -1)).tril()
    return ids, positions, torch.zeros(seen.shape).masked_fill(~seen, -torch.inf), labels


def main() -> None:
    model, folder, *styles = sys.argv[1:]
    Path(folder).mkdir(parents=True, exist_ok=True)
    transformers.utils.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    for style in styles:
        train(
            transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
            tokenizer,
            style,
            Path(folder),
        )


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()
