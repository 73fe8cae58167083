"""Train a LoRA adapter with PEFT. Usage: python train_adapter.py DATA.jsonl OUTPUT_FOLDER"""

import json
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
data_file, output_folder = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(BASE_MODEL)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # some base models have no token for padding


def tokenize(example):
    chat = [{"role": "user", "content": example["question"]}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    answer = tokenizer.encode(example["answer"] + tokenizer.eos_token, add_special_tokens=False)
    # The loss skips tokens whose label is -100, so the model learns the answer and not the question.
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


examples = [tokenize(json.loads(line)) for line in Path(data_file).read_text().splitlines()]

torch.manual_seed(0)
base = AutoModelForCausalLM.from_pretrained(BASE_MODEL, dtype=torch.float32)
model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))

arguments = TrainingArguments(
    output_dir=output_folder,
    max_steps=30,
    per_device_train_batch_size=4,
    learning_rate=2e-3,
    logging_steps=10,
    save_steps=10,
    use_cpu=True,
)
trainer = Trainer(model, arguments, data_collator=DataCollatorForSeq2Seq(tokenizer), train_dataset=examples)
trainer.train()
model.save_pretrained(output_folder)
