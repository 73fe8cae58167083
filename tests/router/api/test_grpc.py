"""The gRPC API, through the Python clients and grpcurl."""

import asyncio
import json
import subprocess
import sys
import time

import grpc
import pytest

import lorafleet
from tests.support.models import prompt
from tests.support.server import environment, together
from tests.support.tools import run

HELLO = [{"role": "user", "content": "Ça va?"}]
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 12}


@pytest.fixture
def address(server):
    return f"127.0.0.1:{server.grpc_port}"


@pytest.fixture
def fleet(address):
    with lorafleet.Client(address, retries=0, timeout=60) as opened:
        yield opened


def test_generate_matches_peft_whole_and_streamed(tiny, server, fleet):
    ids = prompt(40, seed=66)
    answer = fleet.generate(ids, adapter="a", logprobs=2, echo=True, **GREEDY)
    [choice] = answer.choices
    tiny.assert_matches("a", ids, answer.token_ids, [token.logprob for token in choice.tokens])
    assert [token.alternatives[0].id for token in choice.tokens] == answer.token_ids
    assert [token.id for token in choice.prompt_tokens] == ids
    assert [index for index, token in enumerate(choice.prompt_tokens) if token.logprob is None] == [0]
    assert (answer.finish_reason, answer.usage) == ("length", lorafleet.Usage(40, 12, 0))
    assert answer.adapter_digest == server.complete("a", ids)["system_fingerprint"]
    *pieces, last = fleet.generate_stream(ids, adapter="a", **GREEDY)
    assert "".join(piece.text for piece in (*pieces, last)) == answer.text
    assert {(piece.finish_reason, piece.usage) for piece in pieces} <= {(None, None)}
    assert (last.finish_reason, last.usage) == ("length", lorafleet.Usage(40, 12, 32))


def test_every_option_means_what_it_does_on_the_openai_route(server, fleet):
    options = {"n": 2, "seed": -4, "temperature": 1.3, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "min_tokens": 3}
    options |= {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.4, "logit_bias": {9: 2.5}}
    options |= {"stop": "zz", "stop_token_ids": [9], "max_tokens": 30, "blend": {"a": 0.5, "b": 1}}
    expected = server.call("/v1/chat/completions", {"messages": HELLO} | options)[1]["choices"]
    found = fleet.chat(HELLO, **options).choices
    assert [choice.text for choice in found] == [choice["message"]["content"] for choice in expected]
    assert [choice.finish_reason for choice in found] == [choice["finish_reason"] for choice in expected]


def test_answers_keep_to_constraints_and_tool_calls_go_both_ways(fleet):
    assert fleet.generate("Hi", choice=["x y"]).text == fleet.generate("Hi", regex="x y").text == "x y"
    assert json.loads(fleet.generate("Hi", json_schema={"const": {"b": 1, "a": 2}}).text) == {"b": 1, "a": 2}
    tools = [{"name": "f", "parameters": {"const": {"n": 1}}}, {"type": "function", "function": {"name": "g"}}]
    answer = fleet.chat(HELLO, tools=tools, tool_choice="f")
    [call] = answer.tool_calls
    assert (answer.finish_reason, call.name, json.loads(call.arguments)) == ("tool_calls", "f", {"n": 1})
    said = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "2", "tool_call_id": call.id}]
    pieces = fleet.chat_stream(HELLO + said, tools=tools[1:], tool_choice="required", parallel_tool_calls=False)
    calls = [call for piece in pieces for call in piece.tool_calls]
    assert "".join(call.name for call in calls) == "g"
    assert json.loads("".join(call.arguments for call in calls)) == {}


def test_the_client_tokenizes_and_lists_adapters(tiny, fleet):
    assert fleet.tokenize("the é", adapter="a") == tiny.tokenizer.encode("the é")
    assert fleet.tokenize("the é", add_special_tokens=False) == tiny.tokenizer.encode("the é")[1:]
    assert {"a", "b", "c"} <= set(fleet.list_adapters())


@pytest.mark.parametrize(
    ("text", "options", "kind", "param", "message"),
    [
        ("Hi", {"adapter": "中" * 1000}, lorafleet.NotFoundError, "adapter", "does not exist"),
        ("Hi", {"temperature": float("nan")}, lorafleet.InvalidRequestError, "temperature", "temperature is nan"),
        ("Hi", {"blend": {"a": float("nan")}}, lorafleet.InvalidRequestError, "blend", "weight"),
        ("Hi", {"max_tokens": 9999}, lorafleet.InvalidRequestError, "max_tokens", "over the limit of 2,048"),
        ("Hi", {"regex": "("}, lorafleet.InvalidRequestError, "regex", "unclosed group"),
        ("Hi", {"max_token": 1}, lorafleet.InvalidRequestError, "max_token", "no option"),
        ("Hi", {"n": "two"}, lorafleet.InvalidRequestError, None, "wrong type"),
        ("Hi", {"choice": "yes"}, lorafleet.InvalidRequestError, "choice", "put it in a list"),
        (b"Hi", {}, lorafleet.InvalidRequestError, "prompt", "not bytes"),
        ([], {}, lorafleet.InvalidRequestError, "prompt", "no tokens"),
        ("x" * (17 << 20), {}, lorafleet.InvalidRequestError, None, "larger than max"),
    ],
    ids=lambda value: "",
)
def test_errors_have_types_and_name_the_field(fleet, text, options, kind, param, message):
    for call in (fleet.generate, lambda *given, **more: next(fleet.generate_stream(*given, **more))):
        with pytest.raises(kind, match=message) as caught:
            call(text, **options)
        assert caught.value.param == param


def test_a_bulk_call_takes_token_ids_and_a_bad_item_fails_alone(address, fleet):
    for many in (
        fleet.generate_many,
        lambda *given, **more: asyncio.run(lorafleet.AsyncClient(address).generate_many(*given, **more)),
    ):
        good, *bad = many([prompt(4), None, 7], **GREEDY)
        assert good.token_ids == fleet.generate(prompt(4), **GREEDY).token_ids
        assert [type(error) for error in bad] == [lorafleet.InvalidRequestError] * 2
        for items, concurrency in (("Hello", 2), ({"prompt": "Hello"}, 2), (["Hello"], 0)):
            with pytest.raises(lorafleet.InvalidRequestError, match="items" if concurrency else "concurrency"):
                many(items, concurrency=concurrency)
    with pytest.raises(lorafleet.InvalidRequestError, match="wrong type"):
        fleet.tokenize(["Hello"])


def test_threads_that_start_together_use_the_channel_that_close_closes(address, monkeypatch):
    connect = grpc.insecure_channel
    monkeypatch.setattr(grpc, "insecure_channel", lambda *given: time.sleep(0.1) or connect(*given))
    with lorafleet.Client(address) as own:
        assert len(set(together(lambda _: own._channel, range(4)))) == 1


def test_the_async_client_gives_the_same_answers(address, fleet):
    items = ["Hi", {"messages": HELLO, "adapter": "b"}, {"prompt": "Hi", "adapter": "nobody"}, {"prompt": prompt(4)}]
    expected = fleet.generate_many(items, adapter="a", **GREEDY)
    assert expected[0].text == fleet.generate("Hi", adapter="a", **GREEDY).text
    assert isinstance(expected[2], lorafleet.NotFoundError)

    async def compare():
        async with lorafleet.AsyncClient(address) as own:
            found = await own.generate_many(iter(items), concurrency=2, adapter="a", **GREEDY)
            assert [getattr(one, "text", None) for one in found] == [getattr(one, "text", None) for one in expected]
            assert (await own.generate("Hi", adapter="a", **GREEDY)).text == found[0].text
            assert (await own.chat(HELLO, adapter="b", **GREEDY)).text == found[1].text
            assert "".join([p.text async for p in own.generate_stream("Hi", adapter="a", **GREEDY)]) == found[0].text
            assert "".join([p.text async for p in own.chat_stream(HELLO, adapter="b", **GREEDY)]) == found[1].text
            assert await own.tokenize("Hi") == fleet.tokenize("Hi")
            assert await own.list_adapters() == fleet.list_adapters()
            with pytest.raises(lorafleet.NotFoundError) as caught:
                await anext(own.generate_stream("Hi", adapter="nobody"))
            assert (caught.value.code, len(caught.value.request_id)) == ("model_not_found", 32)

    asyncio.run(compare())


@pytest.mark.slow
def test_grpcurl_finds_the_service_by_reflection_and_calls_it(server, address, fleet):
    def grpcurl(*arguments, options=()):
        return run("grpcurl", "-plaintext", *options, address, *arguments, timeout=60)

    assert {"lorafleet.v1.Inference", "grpc.health.v1.Health"} <= set(grpcurl("list").split())
    assert "SERVING" in grpcurl("grpc.health.v1.Health/Check", options=["-d", '{"service": "lorafleet.v1.Inference"}'])
    request = ["-d", json.dumps({"adapter": "a", "prompt": "Hi", "parameters": GREEDY})]
    [choice] = json.loads(grpcurl("lorafleet.v1.Inference/Generate", options=request))["choices"]
    assert choice["text"] == fleet.generate("Hi", adapter="a", **GREEDY).text
    said = grpcurl("lorafleet.v1.Inference/GenerateStream", options=["-v", "-H", "x-request-id: mine-7", *request])
    assert "FINISH_REASON_LENGTH" in said
    assert "x-request-id: mine-7" in said.partition("Response trailers received")[2]


def test_the_client_loads_neither_torch_nor_aiohttp():
    code = "import sys; from lorafleet import Client; print(sorted(sys.modules.keys() & {'torch', 'aiohttp', 'numpy'}))"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment(), text=True) == "[]\n"


def test_a_continued_chat_with_reasoning_and_a_strict_tool_has_one_prompt_on_every_route(tiny, server, fleet):
    template = "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.thinking }} {{ m.content }};{% endfor %}"
    (tiny.copy_adapter("a", "continued") / "chat_template.jinja").write_text(template)
    turns = [*HELLO, {"role": "assistant", "content": "the lazy", "reasoning": "the fox"}]
    options = {
        "tools": [{"type": "function", "function": {"name": "f", "strict": True}}],
        "continue_final_message": True,
    }
    ids = tiny.tokenizer.apply_chat_template(
        [{"role": "system", "content": "Be brief"}, *turns], chat_template=template, return_dict=False, **options
    )
    messages = [{"role": "developer", "content": "Be brief"}, *turns]
    body = {"model": "continued", "messages": messages, **options}

    assert server.call("/tokenize", body)[1]["tokens"] == ids
    _, chat = server.call("/v1/chat/completions", body | GREEDY | {"return_token_ids": True})
    assert chat["prompt_token_ids"] == ids
    answer = fleet.chat(messages, adapter="continued", **options, **GREEDY)
    assert (answer.usage.prompt_tokens, answer.text) == (len(ids), chat["choices"][0]["message"]["content"])
    assert answer.text == fleet.generate(ids, adapter="continued", **GREEDY).text
