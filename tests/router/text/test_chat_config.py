"""A model's chat template, tokenizer and end tokens, as the router reads them."""

import json
import shutil

import pytest
import tokenizers
import transformers

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.text import chat_config, template
from lorafleet_router.text.tokenizer import Tokenizer
from tests.support.answers import template_of
from tests.support.models import EOS, OTHER_END, VOCAB

MESSAGES = [{"role": "system", "content": " Be <b>brief</b> "}, {"role": "user", "content": "Ça va? {{ 1 + 1 }} 中"}]


@pytest.mark.parametrize(
    "text",
    [
        "{% for m in messages %}\n  {% if m.role == 'system' %}{% continue %}{% endif %}\n"
        "{{ m.content | trim }}\n{% endfor %}\n",
        "{{ {'z': messages, 'a': 1} | tojson }}{{ messages[1] | tojson(indent=2) }}",
        "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{{ eos_token }}{% endfor %}",
        "{{ strftime_now('%Y') }}{% if tools is not none %}tools{% endif %}"
        "{% if enable_thinking is defined %}!{% endif %}",
        "{% set ns = namespace(n=0) %}{% for m in messages[::-1] %}{% set ns.n = ns.n + 1 %}{% endfor %}"
        "{{ ns.n }}{{ bos_token }}",
    ],
)
def test_templates_render_as_in_transformers(tiny, text):
    expected = tiny.tokenizer.apply_chat_template(
        MESSAGES, chat_template=text, add_generation_prompt=True, tokenize=False
    )
    base = chat_config.of_model(tiny.folder, tiny.folder, Tokenizer.load(tiny.folder), VOCAB)
    assert template.render(text, MESSAGES, base.special_tokens) == expected


def test_padding_and_truncation_saved_by_a_trainer_are_ignored(tiny, tmp_path):
    trained = transformers.AutoTokenizer.from_pretrained(tiny.folder).backend_tokenizer
    trained.enable_truncation(4)
    trained.enable_padding(length=64)
    trained.save(str(tmp_path / "tokenizer.json"))
    text = "the lazy dog jumps far"
    assert Tokenizer.load(tmp_path).encode(text, add_special_tokens=True, limit=99) == tiny.tokenizer.encode(text)


def test_end_tokens_come_from_the_generation_config_and_then_the_config(tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    tokenizer = Tokenizer.load(tiny.folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 9]}', encoding="utf-8-sig")
    base = chat_config.of_model(folder, folder, tokenizer, VOCAB)
    assert base.end_tokens == {7, 9}
    (folder / "generation_config.json").unlink()
    assert chat_config.of_model(folder, folder, tokenizer, VOCAB).end_tokens == {EOS}
    (folder / "config.json").write_text('{"text_config": {"eos_token_id": 8}}')
    assert chat_config.of_model(folder, folder, tokenizer, VOCAB).end_tokens == {EOS, 8}

    def ends(name, **fields):
        reply = pb.PrepareReply(text_files={name: json.dumps(fields)})
        return chat_config.of_adapter(reply, base, tokenizer).end_tokens

    assert ends("tokenizer_config.json", eos_token="</s>") == {7, 9}
    assert ends("tokenizer_config.json", eos_token={"content": "<end>"}) == {7, 9, OTHER_END}
    assert ends("generation_config.json", eos_token_id=5) == {5}


@pytest.mark.parametrize(
    ("model_type", "flag", "parser"),
    [
        *((name, None, "auto") for name in ("qwen3_vl", "qwen3_5_moe", "gemma4_text", "gpt_oss", "mistral3")),
        *((name, None, "none") for name in ("qwen3", "qwen3_moe", "gemma3", "mistral", "glm4_moe")),
        ("qwen3", "qwen3", "qwen3"),
        ("gpt_oss", "none", "none"),
    ],
)
def test_reasoning_is_parsed_by_default_only_for_the_newer_families(tmp_path, model_type, flag, parser):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    tokenizer = Tokenizer.of_numbers(4)
    base = chat_config.of_model(tmp_path, tmp_path, tokenizer, 4, flag)
    assert (
        base.reasoning_parser == chat_config.of_adapter(pb.PrepareReply(), base, tokenizer).reasoning_parser == parser
    )


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("gptoss", {"<|return|>", "<|call|>"}),
        ("gemma4", {"<|end|>", "<turn|>", "<|tool_response>"}),
        ("qwen3_5_think", {"<|end|>", "<|im_end|>"}),
        ("phi4_mini", {"<|end|>"}),
    ],
)
def test_a_turn_ends_with_the_tokens_of_the_templates_form(tmp_path, name, ends):
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.add_special_tokens(["<|end|>", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>", "<|im_end|>"])
    (tmp_path / "config.json").write_text('{"eos_token_id": 0}')
    (tmp_path / "chat_template.jinja").write_text(template_of(name), "utf-8")
    config = chat_config.of_model(tmp_path, tmp_path, Tokenizer(inner), 6)
    assert set(map(inner.id_to_token, config.end_tokens)) == ends
