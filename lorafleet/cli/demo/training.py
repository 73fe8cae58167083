"""`python -m lorafleet.cli.demo.training MODEL FOLDER STYLE...`: trains the demo's adapters with PEFT.

A first run of the demo spends most of its time here, so three things save work, and none changes the gradients:

- The examples are packed into one sequence, which has no padding and has their common prefix only once.
- Only the last layers have adapters. What the frozen layers below them make of each example is computed once.
- The output head sees only the positions that have a label.
"""

import contextlib
import random
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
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
BATCH_SIZE = 4
WARMUP_STEPS = 2
TRAINED_LAYERS = 8
TARGET_MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
IGNORE_INDEX = -100  # the label of a position that has no loss
SHARED = -1  # the example to which the tokens of the common prefix belong

Example = tuple[list[int], list[int]]  # the token ids of a prompt, and of its answer


@dataclass(frozen=True)
class PackedExamples:
    """Examples as one sequence: their common prefix, and then the rest of each. Every tensor is [tokens]."""

    input_ids: Tensor
    position_ids: Tensor
    example_ids: Tensor  # which example a token belongs to, or SHARED
    labels: Tensor  # the next token if that is part of an answer, or else IGNORE_INDEX

    def rows_of(self, examples: Sequence[int]) -> Tensor:
        """Where the tokens of these examples are, with the common prefix."""
        return torch.isin(self.example_ids, torch.tensor([SHARED, *examples])).nonzero().flatten()

    def select(self, rows: Tensor) -> "PackedExamples":
        return PackedExamples(
            input_ids=self.input_ids[rows],
            position_ids=self.position_ids[rows],
            example_ids=self.example_ids[rows],
            labels=self.labels[rows],
        )

    def attention_mask(self) -> Tensor:
        """[1, 1, tokens, tokens], to add to the scores. It is causal, and hides each example from the others."""
        same_example = self.example_ids[:, None] == self.example_ids
        visible = (same_example | (self.example_ids == SHARED)).tril()
        return torch.where(visible, 0.0, -torch.inf)[None, None]


def pack(examples: Sequence[Example]) -> PackedExamples:
    shared = _common_prefix_length([prompt[:-1] for prompt, _ in examples])  # a prompt's last token has its own label
    first_prompt, _ = examples[0]
    rows = [(first_prompt[position], position, SHARED, IGNORE_INDEX) for position in range(shared)]
    for number, (prompt, answer) in enumerate(examples):
        tokens = prompt + answer
        targets = [IGNORE_INDEX] * (len(prompt) - 1) + answer
        rows += [(tokens[position], position, number, targets[position]) for position in range(shared, len(targets))]
    input_ids, position_ids, example_ids, labels = torch.tensor(rows).T
    return PackedExamples(input_ids=input_ids, position_ids=position_ids, example_ids=example_ids, labels=labels)


def _common_prefix_length(sequences: Sequence[list[int]]) -> int:
    length = 0
    for column in zip(*sequences, strict=False):
        if len(set(column)) > 1:
            break
        length += 1
    return length


@torch.no_grad()
def run_frozen_layers(base: Any, packed: PackedExamples) -> Tensor:
    """The hidden states that enter the first trained layer, [tokens, hidden size]."""
    embeddings = base.model.embed_tokens(packed.input_ids)
    return _run_layers(base, base.model.layers[:-TRAINED_LAYERS], embeddings, packed)


def compute_loss(base: Any, hidden: Tensor, batch: PackedExamples) -> Tensor:
    """The mean loss over the answers' tokens. `hidden` has the batch's rows of `run_frozen_layers`."""
    hidden = _run_layers(base, base.model.layers[-TRAINED_LAYERS:], hidden, batch)
    labeled = batch.labels != IGNORE_INDEX
    logits = base.lm_head(base.model.norm(hidden[labeled]))  # the head has a fifth of the model's weights
    return F.cross_entropy(logits, batch.labels[labeled])


def _run_layers(base: Any, layers: Iterable[Any], hidden: Tensor, packed: PackedExamples) -> Tensor:
    """Runs some of a Llama's decoder layers on [tokens, hidden size]."""
    hidden = hidden[None]
    mask = packed.attention_mask()
    rope = base.model.rotary_emb(hidden, packed.position_ids[None])
    for layer in layers:
        hidden = layer(hidden, attention_mask=mask, position_embeddings=rope)
    return hidden[0]


def train(base: Any, tokenizer: Any, style: str, folder: Path) -> None:
    """Writes the adapter `style` into `folder`, and leaves `base` without an adapter again."""
    packed = pack([_example(tokenizer, question, STYLES[style](answer)) for question, answer in PAIRS])
    frozen_hidden = run_frozen_layers(base, packed)

    torch.manual_seed(0)
    layers = list(range(base.config.num_hidden_layers))[-TRAINED_LAYERS:]
    config = LoraConfig(
        r=8, lora_alpha=16, target_modules=TARGET_MODULES, layers_to_transform=layers, task_type="CAUSAL_LM"
    )
    model = get_peft_model(base, config)  # puts its layers into `base` itself
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=3e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, _learning_rate_factor)

    seeded = random.Random(0)
    for _ in trange(STEPS, desc=f"Training {style:<7}", unit="step"):
        rows = packed.rows_of(seeded.sample(range(len(PAIRS)), BATCH_SIZE))
        compute_loss(base, frozen_hidden[rows], packed.select(rows)).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    # The folder appears whole or not at all, so an interrupted run trains it again.
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as draft:
        model.save_pretrained(Path(draft, style), save_embedding_layers=False)
        with contextlib.suppress(OSError):  # another demo was quicker
            Path(draft, style).rename(folder / style)
    model.unload()


def _learning_rate_factor(step: int) -> float:
    """A linear warm-up, and then a linear decay to zero."""
    return min((step + 1) / WARMUP_STEPS, 1 - step / STEPS)


def _example(tokenizer: Any, question: str, answer: str) -> Example:
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    prompt_ids, answer_ids = tokenizer([prompt, answer], add_special_tokens=False)["input_ids"]
    return prompt_ids, [*answer_ids, tokenizer.eos_token_id]


def main() -> None:
    # PEFT imports bitsandbytes wherever it is installed, and on some CPUs that prints a warning about a missing kernel.
    # Nothing here is quantised, so this makes it look absent.
    sys.modules["bitsandbytes"] = None  # type: ignore[assignment]
    model, folder, *styles = sys.argv[1:]
    Path(folder).mkdir(parents=True, exist_ok=True)
    transformers.utils.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for style in styles:
        train(base, tokenizer, style, Path(folder))


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()
