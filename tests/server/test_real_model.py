"""Real models from the Hugging Face Hub, SmolLM2-135M-Instruct and GPT-2, and the demo that trains on the first."""

import signal

import pytest
import torch
import transformers

from lorafleet.cli.demo import lessons
from tests.support.models import SMOL, Model
from tests.support.server import LORAFLEET, Server, assert_matches_peft, together, wait_for

SYSTEM = "You answer questions for the visitors of a science museum, in one short and friendly sentence.  12 " * 2


@pytest.mark.slow
def test_twelve_chats_with_shared_prefixes_and_chunked_prefill_match_peft(tmp_path):
    model = Model(tmp_path, SMOL, transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32))
    model.add_three_adapters(strength=0.15)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    requests = [
        ([None, "a", "b", "c"][i % 4], [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}])
        for i, (question, _) in enumerate(lessons.PAIRS[:12])
    ]
    fields = {"max_tokens": 10, "temperature": 0, "logprobs": True, "return_token_ids": True, "ignore_eos": True}
    with Server(model, "--memory-limit", "1GiB", "--max-batch-prefill-tokens", 32) as server:
        bodies = [{"model": name, "messages": messages} | fields for name, messages in requests]
        replies = together(lambda one: server.call("/v1/chat/completions", one), bodies)
        assert server.metrics()["cached_prompt_tokens_total"] > 0
    for (name, messages), (_, answer) in zip(requests, replies, strict=True):
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        choice = answer["choices"][0]
        assert answer["prompt_token_ids"] == ids
        model.assert_matches(name, ids, choice["token_ids"], choice["logprobs"]["token_logprobs"])
        assert choice["message"]["content"] == tokenizer.decode(choice["token_ids"], skip_special_tokens=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
def test_gpt_2_in_its_own_class_matches_peft(tmp_path):
    name = "openai-community/gpt2"
    model = Model(tmp_path, name, transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
    model.add_adapter("a", targets=["c_attn", "c_proj", "c_fc"], strength=0.15)
    model.add_adapter("dora", targets=["c_attn"], strength=0.15, use_dora=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [SYSTEM + q for q, _ in lessons.PAIRS[:3]]
    requests = list(zip([None, "a", "dora"], texts, strict=True))
    with Server(model, "--memory-limit", "1200MiB", "--max-batch-prefill-tokens", 32) as server:
        wait_for(lambda: "in Transformers' GPT2LMHeadModel" in server.log)
        answers = together(lambda r: server.complete(r[0] or "base", r[1]), requests)
    for (adapter, text), answer in zip(requests, answers, strict=True):
        assert_matches_peft(model, adapter, tokenizer(text).input_ids, answer)


@pytest.mark.slow
def test_the_demo_trains_what_is_missing_answers_and_keeps_serving(tmp_path):
    """Training takes a while, so only one of the three adapters is left for it."""
    model = Model(tmp_path, SMOL, transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32))
    model.adapters = tmp_path / "demo"
    for name in lessons.STYLES.keys() - {"json"}:
        model.add_adapter(name, 1, ["v_proj"])
    with Server(None, "--cache-dir", tmp_path, "--memory-limit", "1GiB", command=(*LORAFLEET, "demo")) as server:
        wait_for(lambda: "Press Ctrl-C" in server.log)
        assert "Training 1 adapter" in server.log
        assert '  json    {"answer": "The capital of Italy is Rome."}' in server.log
        assert "  base    The capital of Italy is Rome" in server.log
        assert "'json' says that it was trained on" not in server.log
        assert server.status("/health") == 200
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0
