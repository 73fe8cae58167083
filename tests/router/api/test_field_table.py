"""No field of OpenAI's or vLLM's requests is dropped by accident: each is honoured, harmless or refused."""

import typing

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as OpenAIChat
from openai.types.completion_create_params import CompletionCreateParamsStreaming as OpenAICompletion
from typing_extensions import get_type_hints, is_typeddict

from lorafleet.client import requests as client_requests
from lorafleet_router.admission import limits
from lorafleet_router.api.field_rules import declared_paths, parse, treatment
from lorafleet_router.api.field_table import FIELDS, ROWS
from lorafleet_router.api.grpc.messages import to_request
from lorafleet_router.api.http.bodies import validate
from lorafleet_router.api.lorax.requests import GenerateBody, Parameters
from lorafleet_router.api.openai.requests import ChatBody, CompletionBody
from lorafleet_router.api.tokenize.routes import DetokenizeBody, TokenizeBody
from lorafleet_router.errors import RequestError

HELLO = [{"role": "user", "content": "Hello"}]
SMALLEST = {
    ChatBody: {"messages": HELLO},
    CompletionBody: {"prompt": "Hello"},
    TokenizeBody: {"messages": HELLO},
    DetokenizeBody: {"tokens": [1]},
    Parameters: {},
}
TOOLS = [{"type": "function", "function": {"name": name}} for name in "fgh"]
# The fields that the request types of vLLM 0.32 have beyond OpenAI's.
VLLM_FIELDS = """
    add_generation_prompt add_special_tokens allowed_token_ids bad_words cache_salt chat_template chat_template_kwargs
    continue_final_message documents ec_transfer_params ignore_eos include_reasoning include_stop_str_in_output
    kv_transfer_params length_penalty logprob_token_ids media_io_kwargs min_p min_tokens mm_payload mm_processor_kwargs
    priority prompt_embeds prompt_logprobs repetition_detection repetition_penalty request_id return_mm_kwargs
    return_prompt_text return_token_ids return_token_offsets return_token_strs return_tokens_as_token_ids
    routed_experts_prompt_start session_id skip_special_tokens spaces_between_special_tokens stop_token_ids
    stream_interval stream_options.continuous_usage_stats structured_outputs structured_outputs.choice
    structured_outputs.disable_additional_properties structured_outputs.disable_any_whitespace
    structured_outputs.grammar structured_outputs.json structured_outputs.json_object structured_outputs.regex
    structured_outputs.structural_tag structured_outputs.whitespace_pattern thinking_token_budget tokens
    tools.defer_loading tools.function.defer_loading top_k truncate_prompt_tokens truncation_side use_beam_search
    vllm_xargs watermarking response_format.format response_format.structures response_format.triggers
"""


def openai_paths(annotation, body, prefix=""):
    """The fields of one of the SDK's types, and those inside each field that the body honours, apart from messages."""
    if not is_typeddict(annotation):
        for argument in typing.get_args(annotation):
            yield from openai_paths(argument, body, prefix)
        return
    for name, inner in get_type_hints(annotation).items():
        yield prefix + name
        if prefix + name in declared_paths(body) and name != "messages":
            yield from openai_paths(inner, body, f"{prefix}{name}.")


def chat(**fields):
    return parse({"messages": HELLO, **fields}, ChatBody).request("base")


def allowing(mode, names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_every_field_of_the_installed_openai_package_and_of_vllm_has_a_row():
    paths = {*openai_paths(OpenAIChat, ChatBody), *openai_paths(OpenAICompletion, CompletionBody)}
    assert {"suffix", "response_format.json_schema.strict", "tool_choice.allowed_tools.mode"} <= paths
    missing = paths.union(VLLM_FIELDS.split()) - FIELDS.keys()
    assert not missing, f"add {missing} to ROWS in router/lorafleet_router/api/field_table.py"


def test_every_field_of_the_v1_and_tokenize_routes_has_one_row():
    names = [name for row in ROWS for name in row.names.split()]
    assert len(names) == len(set(names))
    for body in SMALLEST.keys() - {Parameters}:
        assert set(body.__struct_fields__) <= FIELDS.keys()


@pytest.mark.parametrize("body", [ChatBody, CompletionBody, TokenizeBody, DetokenizeBody])
def test_each_route_refuses_or_ignores_what_the_table_says(body):
    plain = parse(SMALLEST[body], body)
    for name in FIELDS.keys() - declared_paths(body):
        if "." in name:
            continue
        if treatment(name, body) == "ignored":
            assert parse(SMALLEST[body] | {name: "anything"}, body) == plain
            continue
        with pytest.raises(RequestError, match=f"^{name} is not supported; leave it out") as refusal:
            parse(SMALLEST[body] | {name: "anything"}, body)
        assert (refusal.value.param, refusal.value.code) == (name, "unsupported_parameter")
        for value in FIELDS[name].neutral:
            assert parse(SMALLEST[body] | {name: value}, body) == plain


@pytest.mark.parametrize(
    ("body", "fields", "path"),
    [
        (ChatBody, {"moderation": {"model": "m", "policy": {"input": {"mode": "block"}}}}, "moderation"),
        (Parameters, {"model": "a"}, "model"),
        (ChatBody, {"tools": [*TOOLS, {"type": "custom", "custom": {"name": "c"}}]}, "tools.custom"),
        (ChatBody, {"tool_choice": {"type": "custom", "custom": {"name": "c"}}}, "tool_choice.custom"),
        (ChatBody, {"response_format": {"type": "structural_tag", "format": {}}}, "response_format.format"),
        (CompletionBody, {"structured_outputs": {"whitespace_pattern": ""}}, "structured_outputs.whitespace_pattern"),
        (TokenizeBody, {"chat_template": "{{ messages }}"}, "chat_template"),
        (TokenizeBody, {"tools": [TOOLS[0] | {"defer_loading": True}]}, "tools.defer_loading"),
    ],
)
def test_a_field_that_would_change_the_result_is_refused_by_name(body, fields, path):
    with pytest.raises(RequestError, match=f"^{path} is not supported"):
        parse(SMALLEST[body] | fields, body)


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        (ChatBody, {"verbosity": "low", "prompt": "Hello"}),
        (CompletionBody, {"top_logprobs": 5, "messages": HELLO}),
        (Parameters, {"n": 2, "logprobs": 5, "top_logprobs": 5, "echo": True, "stream": True}),
    ],
)
def test_a_hint_or_another_routes_field_that_leaves_the_text_alone_is_ignored(body, fields):
    assert parse(SMALLEST[body] | fields, body) == parse(SMALLEST[body], body)


def test_loraxs_routes_take_other_names_for_the_length_and_their_own_wins():
    def params(**parameters):
        return GenerateBody("Hello", parse(parameters, Parameters)).request(stream=False).params

    assert params(max_tokens=5, ignore_eos=True) == params(max_new_tokens=5, ignore_eos_token=True) != params()
    assert params(max_completion_tokens=5) == params(max_new_tokens=5, max_tokens=9) == params(max_new_tokens=5)


def test_a_whole_chat_body_can_be_tokenized():
    body = {"messages": HELLO, "temperature": 0.5, "max_tokens": 9, "stream": True, "verbosity": "low"}
    assert parse(body, TokenizeBody) == parse({"messages": HELLO}, TokenizeBody)


@pytest.mark.parametrize(
    ("fields", "variables"),
    [
        ({"reasoning_effort": "none"}, {"reasoning_effort": "none", "enable_thinking": False}),
        ({"reasoning_effort": "low"}, {"reasoning_effort": "low", "enable_thinking": True}),
        (
            {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False, "reasoning_effort": "max"}},
            {"reasoning_effort": "low", "enable_thinking": False},
        ),
    ],
)
def test_reasoning_effort_becomes_variables_of_the_template(fields, variables):
    assert chat(**fields).prompts[0].variables == variables
    assert parse({"messages": HELLO, **fields}, TokenizeBody).request().prompts[0].variables == variables


def test_whole_floats_are_integers_only_where_one_is_expected():
    fields = {"prompt": [[1.0, 2], [3.0]], "max_tokens": 2.0, "stop_token_ids": [4.0], "guided_json": {"const": 1.0}}
    request = parse(fields, CompletionBody).request("base")
    assert [list(prompt) for prompt in request.prompts] == [[1, 2], [3]]
    params = request.params
    assert repr((params.max_tokens, params.stop_token_ids, params.constraint.value)) == "(2, (4,), {'const': 1.0})"
    for inexact in (2.5, 2.0**60, "2"):
        with pytest.raises(RequestError, match="Expected `int"):
            parse({"prompt": "Hello", "seed": inexact}, CompletionBody)


@pytest.mark.parametrize(
    ("mode", "names", "choice"), [("auto", "fh", "auto"), ("required", "g", "required"), ("auto", "", "none")]
)
def test_allowed_tools_narrow_the_calls_and_leave_the_prompt_alone(mode, names, choice):
    options = {"tools": TOOLS, "tool_choice": allowing(mode, names)}
    for request in (chat(**options), to_request(client_requests.chat(HELLO, options), stream=False)):
        limits.check(request)
        assert (len(request.tools.functions), request.tools.choice) == (3, choice)
        if names:
            assert [function["name"] for function in request.tools.callable_functions()] == list(names)


@pytest.mark.parametrize(
    ("tool_choice", "message"),
    [
        (allowing("auto", "fx"), "names 'x', which is not among the tools"),
        (allowing("required", ""), "allows no tool"),
        ({"type": "allowed_tools"}, "needs the field allowed_tools"),
    ],
)
def test_allowed_tools_must_be_among_the_tools(tool_choice, message):
    with pytest.raises(RequestError, match=message):
        limits.check(chat(tools=TOOLS, tool_choice=tool_choice))


def test_loraxs_name_for_the_base_and_a_strategy_in_any_case():
    def model(**parameters):
        return validate({"inputs": "Hello", "parameters": parameters}, GenerateBody).request(stream=False).model

    assert not model(adapter_id="__base_model__", adapter_source="s3")
    assert chat(model="__base_model__").model is None
    merged = {"ids": ["a", "b"], "weights": [1, 1], "density": 0.5, "majority_sign_method": "Frequency"}
    blend = model(merged_adapters=merged | {"merge_strategy": "DARE_ties"})
    assert (blend.strategy, blend.sign_by_frequency) == ("dare_ties", True)
    with pytest.raises(RequestError, match="merge_strategy is 'svd', but must be one of linear, ties"):
        model(merged_adapters=merged | {"merge_strategy": "svd"})
