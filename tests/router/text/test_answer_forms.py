"""Each family's real template writes an answer, and the parser reads it back, in any pieces."""

import json
import random
import time

import pytest

from lorafleet_router.engine.output_processor import join_calls
from lorafleet_router.errors import RequestError
from lorafleet_router.request import Tools
from lorafleet_router.text.answer.markers import CHANNEL, OPENERS
from lorafleet_router.text.answer.parser import AnswerParser
from lorafleet_router.text.answer.reasoning import Reasoning
from tests.support.answers import KINDS, QUESTION, Exchange, calls_of, tools_of

FAMILIES = [
    "qwen3",
    "qwen3_5_think",
    "qwen3_8",
    "nemotron_3_nano",
    "glm4moe",
    "glm4_7",
    "gemma4",
    "gemma4_v10",
    "gptoss",
    "mistral_medium_3_5",
]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
WORDS = ["a", "3", "true", "None", " ", "  ", "\n", "\n\n", "\t", "é中🙂", *'"\\{}[],:<>', "</parameter>x", "<think>"]
TYPES = {
    "string": str,
    "integer": int,
    "number": float,
    "boolean": bool,
    "null": type(None),
    "array": list,
    "object": dict,
}
ANY_OPENER = Reasoning(is_separate=True, openers=(CHANNEL, *OPENERS))


def random_value(rng, depth=0):
    """A value, and a schema for it."""
    kind = rng.choice(["string"] * 3 + list(TYPES)[: 7 if depth < 2 else 5])
    schema = {"type": kind, "description": "Any"}
    if kind == "object":
        return random_object(rng, depth + 1)
    if kind == "array":
        value, item = random_value(rng, depth + 1)
        return [value] * rng.randrange(3), schema | {"items": item}
    values = {"integer": [0, -7, 10**20], "number": [1.5, -2e-9], "boolean": [True, False], "null": [None]}
    return rng.choice(values.get(kind) or ["".join(rng.choices(WORDS, k=rng.randrange(5)))]), schema


def random_object(rng, depth=0):
    members = {key: random_value(rng, depth) for key in rng.sample(["a", "ab", "b-c", "d e", "É"], rng.randrange(4))}
    schema = {"type": "object", "description": "Any", "properties": {key: pair[1] for key, pair in members.items()}}
    return {key: pair[0] for key, pair in members.items()}, schema


def parse(pieces, tools, reasoning=ANY_OPENER):
    parser = AnswerParser(tools, reasoning)
    parts = [parser.push(piece, last=False) for piece in pieces] + [parser.push("", last=True)]
    calls = join_calls((), [call for part in parts for call in part.calls])
    texts = "".join(part.reasoning for part in parts), "".join(part.text for part in parts)
    return *texts, [(call.name, call.arguments) for call in calls]


def typed(value):
    """JSON's text tells true from 1, which Python's == does not."""
    return json.dumps(value, sort_keys=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_what_a_template_writes_is_read_back_in_any_pieces(family):
    for number in range(15):
        rng = random.Random(f"{family} {number}")
        objects = {name: random_object(rng) for name in ("get-it", "get-it.2")}
        most_calls = 1 if family == "gptoss" else 2
        calls = [(name, objects[name][0]) for name in rng.sample(list(objects), rng.randint(0, most_calls))]
        reasoning = rng.choice(["Hm.", "So:\n\n  <tool_call>{}, or <b>?"])
        if family == "gemma4" and not calls:  # this version shows reasoning only before calls
            reasoning = ""
        content = "" if calls and (family == "gptoss" or rng.random() < 0.5) else "Well,\n\n[so] it is < 3"
        tools = tools_of(**{name: schema for name, (_, schema) in objects.items()})
        exchange = Exchange(family, KINDS[number % 3], tools=tools, **THINKING)
        written = exchange.as_written(content, reasoning, calls)

        event, _ = exchange.answer(written)
        expected = (reasoning, content, typed(calls), "tool_calls" if calls else "stop")
        assert (event.reasoning, event.text, typed(calls_of(event)), event.finish) == expected, written
        cuts = sorted(rng.sample(range(len(written)), 5))
        random_pieces = [written[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        for pieces in ([written], written, random_pieces):
            found = parse(pieces, exchange.request.tools, exchange.reasoning)
            assert found == (reasoning, content, [(call.name, call.arguments) for call in event.calls]), pieces


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_that_is_cut_short_is_never_passed_off_as_whole(family):
    arguments = {"a": "one two", "b": 120, "c": {"d": [1]}}
    schema = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "integer"}}}
    exchange = Exchange(family, tools=tools_of(f=schema), **THINKING)
    ids = exchange.encode(exchange.as_written("", "Hm.", [("f", arguments)]))
    cut_short = 0
    for length in range(1, len(ids)):
        event, _ = exchange.answer(ids[:length])
        if event.finish == "tool_calls":
            assert calls_of(event) == [("f", arguments)]
        elif event.calls:
            cut_short += 1
            with pytest.raises(json.JSONDecodeError):
                calls_of(event)
    assert cut_short > 10


@pytest.mark.parametrize("family", FAMILIES)
def test_a_long_string_is_streamed_as_it_comes(family):
    exchange = Exchange(family, tools=tools_of(f={"properties": {"a": {"type": "string"}}}), **THINKING)
    written = exchange.as_written("", "Hm.", [("f", {"a": 'say "hi"\nSTOP'})])
    event, _ = exchange.answer(written.partition("STOP")[0] + "ST", finish=None)
    assert (event.reasoning, event.calls[0].arguments) == ("Hm.", r'{"a": "say \"hi\"\nST')


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "3", "3"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "integer"}, " 3 ", 3),
        ({"type": "integer"}, "three", "three"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"type": ["string", "null"]}, "3", "3"),
        ({"anyOf": [{"type": "integer"}, {"type": "string"}]}, "3", 3),
        ({"anyOf": [{"type": "integer"}, {"type": "string"}]}, "3.5", "3.5"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"const": "true"}, "true", "true"),
        ({"$ref": "#/$defs/code"}, "007", "007"),
        ({"allOf": [{"$ref": "#/$defs/code"}]}, "7", "7"),
        ({"$ref": "#/$defs/loop"}, "7", 7),
        ({"$ref": "#/nowhere"}, "[7]", [7]),
        ({"type": {"a": 1}, "enum": 3, "anyOf": 4}, "x", "x"),
        (True, "False", False),
        ({"type": "object"}, "{'a': ['é', None], 'b': False}", {"a": ["é", None], "b": False}),
        ({"type": ["array", "string"]}, "['a']", "['a']"),
        *(({"type": "array"}, text, text) for text in ("[f()]", "[{1}]", "[1e999, 'a']", r"['\ud800']", "[" * 999)),
    ],
)
def test_a_bare_value_gets_the_schemas_type(schema, text, value):
    definitions = {"code": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}
    tools = Tools([{"name": "f", "parameters": {"properties": {"a": schema}, "$defs": definitions}}])
    for written in (
        f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>",
        f"<tool_call>f<arg_key>a</arg_key><arg_value>{text}</arg_value></tool_call>",
    ):
        [(_, arguments)] = parse(written, tools)[2]
        assert typed(json.loads(arguments)) == typed({"a": value})


def test_gemmas_values_get_the_schemas_types_at_any_depth():
    inner = {"properties": {"zip": {"type": "string"}, "n": {"type": "integer"}}}
    tools = Tools([{"name": "f", "parameters": {"properties": {"a": {"items": inner}}}}])
    written = '<|tool_call>call:f{ a: [{zip:12, <|"|>n<|"|>:<|"|>3<|"|>}] }<tool_call|>'
    assert parse(written, tools) == ("", "", [("f", '{"a": [{"zip": "12", "n": 3}]}')])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "header",
    [
        " to=functions.f<|channel|>commentary json",
        " to=functions.f<|channel|>commentary <|constrain|>json",
        "<|channel|>commentary to=functions.f <|constrain|>json",
        "<|channel|>commentary to=functions.f<|constrain|>json",
        "<|channel|>analysis to=functions.f code",
        "<|channel|>commentary to=functions.f",
    ],
)
def test_harmony_has_many_headers_for_a_call_and_its_preamble_is_text(kind, header):
    exchange = Exchange("gptoss", kind, tools=tools_of(f={}))
    before = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
    before = before.format("One") + before.format("Two") + before.format("Wait.").replace("analysis", "commentary")
    for lead, expected in (("", ("", "")), (before, ("One\nTwo", "Wait."))):
        event, _ = exchange.answer(f'{lead}{header}<|message|>{{"a": 1}}')
        assert (event.reasoning, event.text, calls_of(event)) == (*expected, [("f", {"a": 1})])


@pytest.mark.parametrize(
    "written",
    [
        "<tool_call>\n<function=g>\n</function>\n</tool_call>",
        "<tool_call>g<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>",
        "<|tool_call>call:g{a:1}<tool_call|>",
        "Write <tool_call>f and <function=f>, or <think> and </think>.",
        "to=f is how it starts",
    ],
)
def test_what_is_no_call_to_a_known_tool_stays_text(written):
    assert parse(written, Tools([{"name": "f"}])) == ("", written, [])


@pytest.mark.parametrize("kind", ["special", "added"])
@pytest.mark.parametrize("family", [family for family in FAMILIES if "gemma" not in family and "qwen" not in family])
@pytest.mark.parametrize("options", [{}, {"skip_special_tokens": False}, {"stop": ["dog!", "</think>?"]}])
def test_reasoning_is_moved_and_counted_without_tools(family, kind, options):
    exchange = Exchange(family, kind, **options)
    written = exchange.as_written("It is so.", "the lazy dog").replace("\n</think>", "</think>")
    event, reasoning_tokens = exchange.answer(written)
    assert (event.reasoning, event.text) == ("the lazy dog", "It is so.")
    if "stop" not in options:  # which holds text back, and the marker with it
        assert reasoning_tokens == len(exchange.encode("the lazy dog"))


def test_reasoning_that_is_cut_off_is_no_answer():
    exchange = Exchange("qwen3_5_think")
    event, reasoning_tokens = exchange.answer("the lazy dog </thi", finish="length")
    assert (event.reasoning, event.text, reasoning_tokens) == ("the lazy dog </thi", "", len(event.tokens))


@pytest.mark.parametrize(
    ("family", "options", "written", "reasoning", "text"),
    [
        ("qwen3_5_think", {"reasoning_effort": "none"}, "So.", "", "So."),
        ("qwen3_5_nothink", {}, "So.", "", "So."),
        ("qwen3_5_nothink", {"reasoning_effort": "high"}, "Hm.\n</think>\n\n  So.", "Hm.", "  So."),
        ("glm4_7", {"reasoning_effort": "none"}, "So.", "", "So."),
        ("qwen3_5_think", {}, "<think>\nHm.</think>So.", "Hm.", "So."),
        ("qwen3_5_think", {"include_reasoning": False}, "Hm.</think>So.", "", "So."),
        ("qwen3", {"kind": "added"}, "Write <think>a</think>.", "", "Write <think>a</think>."),
        ("gemma4", {}, "So.<|channel>thought\nHm.<channel|> Yes.", "Hm.", "So. Yes."),
        ("gemma4", {"stop": ["So.!"]}, "A. So.<|channel>thought\nHm.<channel|> Yes.", "Hm.", "A. So. Yes."),
        ("qwen3", {"parser": "qwen3"}, "<think>Hm.</think>So.", "Hm.", "So."),
        ("qwen3", {"parser": "mistral", "kind": "added"}, "<think>Hm.</think>So.", "", "<think>Hm.</think>So."),
        ("qwen3_5_think", {"parser": "none", "kind": "added"}, "Hm.\n</think>\n\nSo.", "", "Hm.\n</think>\n\nSo."),
    ],
)
def test_the_prompt_the_options_and_the_flag_decide_what_is_reasoning(family, options, written, reasoning, text):
    event, _ = Exchange(family, **options).answer(written)
    assert (event.reasoning, event.text) == (reasoning, text)


def test_gemma_reasons_on_after_a_calls_result():
    call = {"id": "a", "function": {"name": "f", "arguments": "{}"}}
    result = {"role": "tool", "content": "<|channel>", "tool_call_id": "a"}
    messages = [QUESTION, {"role": "assistant", "tool_calls": [call]}, result]
    event, _ = Exchange("gemma4_v10", messages=messages, **THINKING).answer("Hm.\n<channel|>So.")
    assert (event.reasoning, event.text) == ("Hm.", "So.")


def test_reasoning_cannot_be_left_out_without_a_parser():
    with pytest.raises(RequestError, match="set --reasoning-parser"):
        Exchange("qwen3", parser="none", include_reasoning=False)


@pytest.mark.parametrize(
    ("start", "piece"),
    [
        ("<think>", "\n\n\n\n"),
        ("", "    "),
        ("{", '"a":{ '),
        ("<tool_call><function=f><parameter=a>", "</parameter> "),
        ("<|tool_call>call:f{a:[", "1,"),
        ("<|tool_call>call:f{a:", "[["),
    ],
)
def test_a_piece_costs_no_more_late_in_a_long_answer_than_early(start, piece):
    parser = AnswerParser(Tools([{"name": "f"}]), ANY_OPENER)

    def cpu_seconds():
        began = time.thread_time()
        for _ in range(100):
            parser.push(piece, last=False)
        return time.thread_time() - began

    parser.push(start + piece * 100, last=False)
    early = min(cpu_seconds() for _ in range(3))
    parser.push(piece * 3000, last=False)
    assert min(cpu_seconds() for _ in range(3)) < 5 * early
