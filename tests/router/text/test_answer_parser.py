"""Finding tool calls in a streamed answer, in the forms of Hermes, Llama and Mistral."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorafleet_router.engine.output_processor import join_calls
from lorafleet_router.request import Tools
from lorafleet_router.text.answer.markers import CALL_MARKERS, CLOSERS
from lorafleet_router.text.answer.parser import AnswerParser

TOOLS = Tools([{"name": "f"}, {"name": "get.time"}])
ARGUMENTS = {"q": 'a "}" \\', "n": {"m": [1, {}]}}
A = json.dumps(ARGUMENTS)
F = f'{{"name": "f", "arguments": {A}}}'
G = '{"name":"get.time","parameters":{}}'
BOTH = [("f", ARGUMENTS), ("get.time", {})]


def parse(pieces, tools=TOOLS):
    parser = AnswerParser(tools)
    text = ""
    calls = ()
    for i, piece in enumerate(pieces, 1):
        _, more, new = parser.push(piece, last=i == len(pieces))
        text = text + more
        calls = join_calls(calls, new)
    assert [call.number for call in calls] == list(range(len(calls)))
    assert all(len(call.id) == 9 for call in calls)
    return text, [(call.name, call.arguments) for call in calls]


@pytest.mark.parametrize(
    ("answer", "text", "calls"),
    [
        (f"Let me see.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>\n", "Let me see.", BOTH),
        (f"<tool_call>{F}</tool_call> Done <b>", "Done <b>", BOTH[:1]),
        (f'<tool_call>\n{{"arguments": {A}, "name": "f"}}\n</tool_call>', "", BOTH[:1]),
        (f'<tool_call>{{"name": "f", "arguments": {json.dumps(A)}}}', "", BOTH[:1]),
        ('<tool_call>{"name": "get.time"}</tool_call>', "", BOTH[1:]),
        (f"{F}; {G}", "", BOTH),
        (f"<|python_tag|>{G}", "", BOTH[1:]),
        ('\n{"type": "function", "name": "get.time", "parameters": {}}', "", BOTH[1:]),
        (f"[TOOL_CALLS] [{F}, {G}]", "", BOTH),
        (f"Sure[TOOL_CALLS]f[ARGS]{A}[TOOL_CALLS]get.time[ARGS]{{}}", "Sure", BOTH),
    ],
)
def test_each_form_gives_its_calls_whole_or_letter_by_letter(answer, text, calls):
    for pieces in ([answer], list(answer)):
        found_text, found = parse(pieces)
        assert (found_text, [(name, json.loads(arguments)) for name, arguments in found]) == (text, calls)


@pytest.mark.parametrize(
    "answer",
    [
        " Plain text, with <tool and [TOOL and trailing space \n",
        f"An example: {F}",
        '{"name": "f", "age": 3}',
        '{"name": ["f"]}',
        '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>',
        "<tool_call>{not JSON}</tool_call>",
        '<tool_call>{"name": "f", "argu',
        "[TOOL_CALLS]unknown[ARGS]{}",
        " " * 200 + "{",
    ],
)
def test_what_is_no_call_stays_text(answer):
    assert parse([answer]) == parse(list(answer)) == (answer, [])


def test_text_and_arguments_are_passed_on_as_they_come():
    parser = AnswerParser(TOOLS)
    assert parser.push("Well <tool", last=False) == ("", "Well", [])
    _, _, [call] = parser.push('_call>{"name": "f", "arguments": {"q": "Ro', last=False)
    assert (call.name, call.arguments) == ("f", '{"q": "Ro')
    assert parser.push('me"}}', last=False) == ("", "", [(0, "", "", 'me"}')])


def test_without_parallel_calls_only_the_first_counts():
    assert parse([f"{F}; {G}"], TOOLS._replace(parallel=False)) == ("", [("f", A)])


@given(
    st.lists(
        st.sampled_from([*CALL_MARKERS, "<think>", "</think>", F, G, A, *'{}[]",; \n\\f']), min_size=1, max_size=10
    )
)
def test_the_pieces_make_no_difference_and_no_text_is_lost(pieces):
    text, calls = parse(pieces)
    assert (text, calls) == parse(["".join(pieces)])
    assert calls or text == "".join(pieces)


CALLS = [f"<tool_call>{F}</tool_call>", f"<|python_tag|>{F}", F, f"[TOOL_CALLS][{F}]", f"[TOOL_CALLS]f[ARGS]{A}"]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("opener", "closer"), CLOSERS.items())
def test_nothing_inside_reasoning_is_a_call_but_what_follows_it_can_be(call, opener, closer):
    reasoning = f"{opener}{call}, or {call}? I will not.{closer}"
    for split in (list, lambda answer: [answer]):
        for no_call in (f"{reasoning}No.", f"Well. {reasoning}", reasoning.removesuffix(closer)):
            assert parse(split(no_call)) == (no_call, [])
        assert parse(split(f"{reasoning}\n\n{call}")) == (reasoning, [("f", A)])
        assert parse(split(f"{call}\n{reasoning}{call}")) == (reasoning, [("f", A)] * 2)


def test_a_marker_of_reasoning_in_an_argument_opens_nothing():
    call = '<tool_call>{"name": "f", "arguments": {"q": "<think>"}}</tool_call>'
    assert parse([call * 2]) == ("", [("f", '{"q": "<think>"}')] * 2)


def test_a_call_to_a_tool_that_is_not_allowed_stays_text():
    tools = TOOLS._replace(allowed=("get.time",))
    assert parse([F], tools) == (F, [])
    assert parse([G], tools) == ("", [("get.time", "{}")])
