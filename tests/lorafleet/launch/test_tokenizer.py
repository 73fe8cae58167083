"""The tokenizer that the launcher builds for the router gives the ids that Transformers gives."""

import asyncio
import json

import pytest
import tokenizers
import transformers
from tokenizers import normalizers

from lorafleet.launch.tokenizer import tokenizer_folder
from lorafleet_router.errors import StartError
from lorafleet_router.text import chat_config, template
from lorafleet_router.text.tokenizer import Tokenizer

MESSAGES = [{"role": "user", "content": "a b"}]


def save_in_llama_2s_form(folder):
    """Its file puts a space after every special token, which the tokenizer class does not."""
    names = ["<unk>", "<s>", "</s>", "▁", "a", "b", "[", "▁a", "▁b", "▁["]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({n: i for i, n in enumerate(names)}, [("▁", n) for n in "ab["]))
    inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    inner.add_special_tokens(names[:3])
    folder.mkdir()
    inner.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizer", "chat_template": "{{ bos_token }}[ {{ messages[0].content }}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text('{"model_type": "llama", "hidden_size": 32}')
    return folder


def build(folder):
    return asyncio.run(tokenizer_folder(str(folder), folder, folder.parent))


def test_ids_are_those_of_transformers_where_the_bare_file_gives_others(tmp_path, monkeypatch):
    folder = save_in_llama_2s_form(tmp_path / "model")
    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(MESSAGES, return_dict=False)
    path = folder / "tokenizer_config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig")

    built = build(folder)
    tokenizer = Tokenizer.load(built)
    own = chat_config.of_model(folder, built, tokenizer, 10)
    text = template.render(own.template, MESSAGES, own.special_tokens)
    assert tokenizer.encode(text, False, 99) == expected != Tokenizer.load(folder).encode(text, False, 99)

    monkeypatch.setattr("sys.executable", "false")
    assert build(folder) == built  # from the cache
    (folder / "config.json").write_text('{"model_type": "llama", "hidden_size": 64}')
    assert build(folder) == built
    (folder / "config.json").write_text('{"model_type": "qwen2", "hidden_size": 64}')
    with pytest.raises(StartError, match="cannot load the model's tokenizer"):
        build(folder)
    (folder / "config.json").write_text('{"model_type": "llama", "hidden_size": 32}')
    path.write_text("{}")
    with pytest.raises(StartError, match="cannot load the model's tokenizer"):
        build(folder)


@pytest.mark.parametrize("in_files", [False, True])
def test_a_template_for_tools_is_kept_beside_the_usual_one(tmp_path, in_files):
    folder = save_in_llama_2s_form(tmp_path / "model")
    saved = transformers.AutoTokenizer.from_pretrained(folder, chat_template={"default": "a", "tool_use": "b"})
    saved.save_pretrained(folder, save_jinja_files=in_files)
    own = chat_config.of_model(folder, built := build(folder), Tokenizer.load(built), 10)
    assert (own.template, own.tool_template) == ("a", "b")


def test_a_template_that_only_the_processor_has_is_used(tmp_path):
    folder = save_in_llama_2s_form(tmp_path / "model")
    config = {"tokenizer_class": "LlamaTokenizer", "processor_class": "PixtralProcessor"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.json").write_text('{"chat_template": "a"}')
    built = build(folder)
    assert chat_config.of_model(folder, built, Tokenizer.load(built), 10).template == "a"
