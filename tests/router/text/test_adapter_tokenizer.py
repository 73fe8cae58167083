"""An adapter's own tokenizer files, from its folder through the loader to a prompt's tokens, against Transformers."""

import copy
import json
from itertools import product

import pytest
import transformers
from tokenizers import processors

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.request import Chat, Request, Tools
from lorafleet_router.sampling_params import SamplingParams
from lorafleet_router.text import chat_config, prompts
from lorafleet_router.text.conversation import render_chat
from lorafleet_router.text.tokenizer import Tokenizer
from lorafleet_shard.errors import AdapterError
from lorafleet_shard.loader.service import Loader
from tests.support.models import BOS, EOS, OTHER_END, TEMPLATE, VOCAB

TEXT = "the lazy dog jumps far"
OWN_START = processors.TemplateProcessing("<end> $A", special_tokens=[("<end>", OTHER_END)])
POST_PROCESSORS = {
    "start": OWN_START,
    "both": processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", BOS), ("</s>", EOS)]),
    "neither": processors.ByteLevel(),
    "null": None,
    "sequence": processors.Sequence([processors.ByteLevel(), OWN_START]),
    "roberta": processors.RobertaProcessing(("</s>", EOS), ("<end>", OTHER_END)),
}


@pytest.fixture(scope="module")
def read(tiny, tmp_path_factory):
    """Gives the chat config and the tokenizer of the adapter in a folder."""
    launch = pb.Launch(
        model_dir=str(tiny.folder),
        adapter_dirs=[str(tiny.adapters)],
        cache_dir=str(tmp_path_factory.mktemp("cache")),
        dtype="float32",
        shards=1,
        neighbours=[0],
    )
    loader = Loader(launch)
    tokenizer = Tokenizer.load(tiny.folder)
    base = chat_config.of_model(tiny.folder, tiny.folder, tokenizer, VOCAB)

    def read(folder):
        reply = loader.prepare(pb.PrepareRequest(name=folder.name, max_pages=1024))
        return chat_config.of_adapter(reply, base, tokenizer), tokenizer

    return read


def tokens(model, prompt=TEXT, **fields):
    return prompts.tokenize(Request(model=None, prompts=(prompt,), **fields), *model)


@pytest.mark.parametrize("name", POST_PROCESSORS)
def test_a_text_gets_the_special_tokens_of_the_adapters_tokenizer(tiny, read, name):
    folder = tiny.copy_adapter("a", f"post-processor-{name}")
    trained = transformers.AutoTokenizer.from_pretrained(tiny.folder)
    trained.backend_tokenizer.post_processor = POST_PROCESSORS[name]
    trained.save_pretrained(folder)
    own = transformers.AutoTokenizer.from_pretrained(folder)
    model = read(folder)

    assert tokens(model) == own.encode(TEXT) != tiny.tokenizer.encode(TEXT)
    assert tokens(model, add_special_tokens=False) == own.encode(TEXT, add_special_tokens=False)
    spans = prompts.token_spans(Request(model=None, prompts=(TEXT,)), *model)
    assert [span.id for span in spans] == own.encode(TEXT)
    for own.truncation_side in ("left", "right"):
        params = SamplingParams(truncate_prompt_tokens=4, truncation_side=own.truncation_side)
        assert tokens(model, params=params) == own.encode(TEXT, truncation=True, max_length=4)


@pytest.mark.parametrize("name", POST_PROCESSORS)
def test_truncation_keeps_the_special_tokens_that_the_bases_tokenizer_adds(tiny, name):
    own = copy.deepcopy(tiny.tokenizer)
    own.backend_tokenizer.post_processor = POST_PROCESSORS[name]
    tokenizer = Tokenizer(copy.deepcopy(own.backend_tokenizer))
    for own.truncation_side, text, length in product(("left", "right"), ("", TEXT, TEXT * 500), (3, 4, 99)):
        ids = tokenizer.encode_truncated(text, True, length, keeps_start=own.truncation_side == "right")
        assert ids == own.encode(text, truncation=True, max_length=length)


def test_add_bos_token_counts_only_without_a_tokenizer_json(tiny, read):
    folder = tiny.copy_adapter("a", "add-bos-token")
    plain = tiny.tokenizer.encode(TEXT, add_special_tokens=False)
    config = folder / "tokenizer_config.json"
    for fields, expected in (
        ({}, [BOS, *plain]),
        ({"add_bos_token": True, "bos_token": "<end>"}, [OTHER_END, *plain]),
        ({"add_bos_token": False, "add_eos_token": True}, [*plain, EOS]),
    ):
        config.write_text(json.dumps(fields))
        assert tokens(read(folder)) == expected

    tiny.tokenizer.save_pretrained(folder)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"add_bos_token": False}))
    assert tokens(read(folder)) == transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT) == [BOS, *plain]


@pytest.mark.parametrize("single", [7, [{"SpecialToken": {"id": "lost"}}, {"Sequence": {}}], [{"Sequence": {}}] * 2])
def test_a_broken_post_processor_is_refused(tiny, read, single, tmp_path):
    folder = tiny.copy_adapter("a", tmp_path.name)
    (folder / "tokenizer.json").write_text(json.dumps({"post_processor": {"single": single}}))
    with pytest.raises(AdapterError, match=r"post_processor in tokenizer\.json"):
        read(folder)


@pytest.mark.parametrize("in_files", [True, False])
def test_a_request_with_tools_gets_the_adapters_template_for_tools(tiny, read, in_files):
    folder = tiny.copy_adapter("a", f"tool-template-{in_files}")
    templates = {"default": TEMPLATE, "tool_use": "{{ tools[0].function.name }}" + TEMPLATE}
    own = transformers.AutoTokenizer.from_pretrained(tiny.folder, chat_template=templates)
    own.save_pretrained(folder, save_jinja_files=in_files)
    messages = [{"role": "user", "content": "Hi"}]
    function = {"name": "weather"}

    for tools, wrapped in ((None, None), (Tools([function]), [{"type": "function", "function": function}])):
        expected = own.apply_chat_template(messages, wrapped, add_generation_prompt=True, tokenize=False)
        request = Request(model=None, prompts=(Chat(messages),), tools=tools)
        assert render_chat(*prompts.chat_arguments(request, *request.prompts, read(folder)[0])) == expected
