"""Reasoning through every front end. The model is random, so biases make it write a few x and then close."""

import json

import openai
import pytest
import transformers

import lorafleet
from tests.support.answers import QUESTION, template_of, tools_of
from tests.support.server import Server

SCHEMA = {"type": "object", "properties": {"n": {"enum": ["3"]}, "m": {"const": 3}}, "required": ["n", "m"]}


@pytest.fixture(scope="module")
def steering(tiny):
    """Adds the adapter `thinker`, with Qwen3.5's template and markers. Returns the options that steer it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.folder)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>", "<tool_call>", "</tool_call>"]})
    tokenizer.chat_template = template_of("qwen3_5_think")
    tokenizer.save_pretrained(
        tiny.add_adapter("thinker", vocab=len(tokenizer), modules_to_save=["embed_tokens", "lm_head"])
    )
    biases = {"x": 100, "</think>": 80, "y": 79, "}": 40}
    logit_bias = {tokenizer.convert_tokens_to_ids(token): bias for token, bias in biases.items()}
    return {"temperature": 0, "frequency_penalty": 2, "logit_bias": logit_bias}


@pytest.fixture(scope="module")
def server(tiny, steering):
    with Server(tiny, "--reasoning-parser", "auto", "--max-total-tokens", "2048") as server:
        yield server


@pytest.fixture(scope="module")
def chat(server):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="unused") as client:
        yield client.chat.completions


def test_reasoning_is_the_same_whole_streamed_and_over_grpc(server, chat, steering):
    options = steering | {"model": "thinker", "messages": [QUESTION], "max_tokens": 30}
    whole = chat.create(**options)
    message = whole.choices[0].message
    reasoning_tokens = whole.usage.completion_tokens_details.reasoning_tokens
    assert message.reasoning == message.reasoning_content
    assert set(message.reasoning) <= {"x", "y"}
    assert 0 < reasoning_tokens == len(message.reasoning)
    assert message.content

    *chunks, last = chat.create(**options, stream=True, stream_options={"include_usage": True})
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks]
    for field in ("reasoning", "reasoning_content", "content"):
        assert "".join(delta.get(field) or "" for delta in deltas) == getattr(message, field)
    assert last.usage.completion_tokens_details.reasoning_tokens == reasoning_tokens

    with lorafleet.Client(f"127.0.0.1:{server.grpc_port}") as client:
        options = steering | {"adapter": "thinker", "max_tokens": 30}
        answer = client.chat([QUESTION], **options)
        assert (answer.reasoning_content, answer.text) == (message.reasoning, message.content)
        assert answer.usage.reasoning_tokens == reasoning_tokens
        assert (
            "".join(piece.reasoning_content for piece in client.chat_stream([QUESTION], **options)) == message.reasoning
        )
        answer = client.chat([QUESTION], reasoning_effort="none", **options)
        assert (answer.reasoning_content, answer.text[0], answer.usage.reasoning_tokens) == ("", "x", 0)
        with pytest.raises(lorafleet.InvalidRequestError, match="must be one of none, minimal"):
            client.chat([QUESTION], reasoning_effort="much")


def test_structured_output_and_a_forced_call_follow_the_reasoning(chat, steering):
    options = steering | {"model": "thinker", "messages": [QUESTION], "max_tokens": 200}
    message = chat.create(**options, extra_body={"guided_choice": ["yes"]}).choices[0].message
    assert (message.reasoning[0], message.content) == ("x", "yes")
    [choice] = chat.create(
        **options, tools=tools_of(f=SCHEMA), tool_choice="required", parallel_tool_calls=False
    ).choices
    assert (choice.message.reasoning[0], choice.message.content, choice.finish_reason) == ("x", None, "tool_calls")
    assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [{"n": "3", "m": 3}]


def test_a_model_that_does_not_reason_answers_as_without_the_parser(tiny, server, chat):
    answer = chat.create(
        model="a", messages=[QUESTION], max_tokens=8, temperature=0, extra_body={"return_token_ids": True}
    )
    [choice] = answer.choices
    assert choice.message.content == tiny.tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    assert (choice.message.reasoning_content, answer.usage.completion_tokens_details.reasoning_tokens) == (None, 0)
