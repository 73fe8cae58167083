"""A model's chat template, tokenizer and end tokens, as the router reads them."""

import json
import shutil

import pytest
import transformers

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.text import chat_config, template
from lorafleet_router.text.tokenizer import Tokenizer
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

    def ends(name, **fields):
        reply = pb.PrepareReply(text_files={name: json.dumps(fields)})
        return chat_config.of_adapter(reply, base, tokenizer).end_tokens

    assert ends("tokenizer_config.json", eos_token="</s>") == {7, 9}
    assert ends("tokenizer_config.json", eos_token={"content": "<end>"}) == {7, 9, OTHER_END}
    assert ends("generation_config.json", eos_token_id=5) == {5}
