"""Grammars for each family's reasoning and calls: they allow what its template writes, and only what is valid."""

import json
import random
import re
from itertools import product

import jsonschema
import numpy as np
import pytest

from tests.support.answers import Exchange, calls_of, tools_of

pytest.importorskip("llguidance")
FAMILIES = ["qwen3", "qwen3_5_think", "glm4moe", "glm4_7", "gemma4_v10", "gptoss", "mistral_medium_3_5"]
# To llguidance, an added token in angle brackets is special too. Mistral's are in square ones.
CASES = [*product(FAMILIES, ["special", "plain"]), ("mistral_medium_3_5", "added")]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
CLOSED = {"type": "object", "additionalProperties": False}
NODE = CLOSED | {"properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}}, "required": ["next"]}
SMALL = {"type": "integer", "minimum": 1, "maximum": 20}
PROPERTIES = {
    "code": {"type": "string", "pattern": "^[A-Z]{2}\\d$"},
    "day": {"type": "string", "format": "date"},
    "days": SMALL,
    "fixed": {"const": {"a": [1, "b"]}},
    "flag": {"type": "boolean"},
    "list": {"type": "array", "items": SMALL, "minItems": 1, "maxItems": 3},
    "node": {"$ref": "#/$defs/node"},
    "note": {"type": ["string", "null"], "maxLength": 9},
    "text": {"type": "string", "minLength": 2, "maxLength": 12},
    "unit": {"enum": ["1", "c f", 2]},
}
SCHEMAS = {
    "f": CLOSED | {"properties": PROPERTIES, "required": ["days", "text"], "$defs": {"node": NODE}},
    "f-2": CLOSED | {"properties": {}},
    "g": {"type": "object", "properties": {"a": SMALL}, "additionalProperties": {"type": "boolean"}},
}
ARGUMENTS = {
    "code": "AB1",
    "day": "2024-02-29",
    "days": 12,
    "fixed": {"a": [1, "b"]},
    "flag": True,
    "list": [1, 2],
    "node": {"next": {"next": None}},
    "note": None,
    "text": ' a <\n"é"\n',
    "unit": "1",
}


def random_walk(exchange, matcher, rng):
    """Token ids that the grammar allows. Free text would never end by chance, so the walk often spells a closer."""
    tokenizer = exchange.tokenizer
    end = tokenizer.token_id("</s>")
    closers = [exchange.encode(text) for text in ("</think>", "[/THINK]", "<channel|>", "<|end|>")]
    matcher = matcher.deep_copy()
    ids = []
    while True:
        allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
        assert not matcher.get_error(), tokenizer.decode(ids, True, special=True)
        chosen = [rng.choice(allowed)]
        if chosen == [end]:
            return ids
        if (
            len(allowed) > 100
            and rng.random() < 0.5
            and matcher.validate_tokens(closer := rng.choice(closers)) == len(closer)
        ):
            chosen = closer
        matcher.consume_tokens(chosen)
        ids += chosen


@pytest.mark.parametrize(("family", "kind"), CASES)
def test_a_forced_call_follows_the_reasoning_in_the_templates_form_and_fits_its_schema(family, kind):
    exchange = Exchange(family, kind, tools=tools_of(**SCHEMAS), tool_choice="required", **THINKING)
    calls = [("f", ARGUMENTS), ("f-2", {}), ("g", {"a": 1, "ab": False})][: 1 if family == "gptoss" else 3]
    assert exchange.allows(exchange.as_written("", "I could <b>.\nYes.", calls))
    assert not exchange.allows(exchange.as_written("No.", "Hm."))
    for wrong in ({"days": 21}, {"code": "AB"}, {"text": "a"}, {"list": []}, {"day": "2023-04-31"}, {"other": 1}):
        assert not exchange.allows(exchange.as_written("", "Hm.", [("f", ARGUMENTS | wrong)])), wrong
    matcher = exchange.matcher()
    rng = random.Random(f"{family} {kind}")
    for _ in range(4):
        ids = random_walk(exchange, matcher, rng)
        event, _ = exchange.answer(ids)
        assert (event.finish, event.text) == ("tool_calls", ""), exchange.tokenizer.decode(ids, True, special=True)
        for name, arguments in calls_of(event):
            jsonschema.Draft202012Validator(SCHEMAS[name]).validate(arguments)


@pytest.mark.parametrize(("family", "kind"), CASES)
def test_structured_output_begins_after_the_reasoning(family, kind):
    value = {"a": "[THINK] <think>"} if kind == "plain" else {"a": "b"}
    exchange = Exchange(family, kind, guided_json={"const": value}, **THINKING)
    written = exchange.as_written(json.dumps(value), "Hm, {no}.")
    event, _ = exchange.answer(written)
    assert exchange.allows(written)
    assert (event.reasoning, json.loads(event.text)) == ("Hm, {no}.", value)
    assert not exchange.allows(exchange.as_written("No.", "Hm."))

    pattern = r"\n?[ab]<\|end\|>"
    exchange = Exchange(family, kind, guided_regex=pattern, **THINKING)
    matcher = exchange.matcher()
    rng = random.Random(f"{family} {kind}")
    texts = {exchange.answer(random_walk(exchange, matcher, rng))[0].text for _ in range(12)}
    assert all(re.fullmatch(pattern, text) for text in texts), texts
    assert any(text.startswith("\n") for text in texts)


@pytest.mark.parametrize(
    ("family", "options", "reasoning"),
    [
        ("qwen3", {"reasoning_effort": "none"}, "<think>Hm.</think>"),
        ("qwen3_5_nothink", {}, "<think>Hm.</think>"),
        ("qwen3_vl", {}, "<think>Hm.</think>"),
        ("gemma4", {}, "<|channel>thought\nHm.<channel|>"),
        ("qwen3_5_think", {"parser": "none"}, "Hm.</think>"),
    ],
)
def test_a_grammar_holds_from_the_first_token_where_there_is_to_be_no_reasoning(family, options, reasoning):
    exchange = Exchange(family, guided_json={"const": 1}, **options)
    assert exchange.allows("1")
    assert not exchange.allows(f"{reasoning}1")


@pytest.mark.parametrize("kind", ["special", "plain"])
@pytest.mark.parametrize("family", ["qwen3_5_think", "glm4_7", "gemma4_v10"])
def test_a_bare_string_may_be_long_and_an_object_may_be_free(family, kind):
    long = {"properties": {"a": {"type": ["string", "null"], "maxLength": 300}, "b": {"maxLength": 50_000}}}
    exchange = Exchange(
        family, kind, tools=tools_of(f=long, g={}, h={"type": "object"}), tool_choice="required", **THINKING
    )
    calls = [
        ("f", {"a": "<" * 300, "b": "the dog\n" * 50}),
        ("f", {"a": None}),
        ("h", {"a": [1, {"b": "x"}, []], "c": "y"}),
    ]
    assert exchange.allows(exchange.as_written("", "Hm.", calls))
    assert not exchange.allows(exchange.as_written("", "Hm.", [("f", {"a": "<" * 301})]))
    assert not exchange.allows(exchange.as_written("", "Hm.", [("g", {"a": 1})]))


@pytest.mark.parametrize("family", ["qwen3_5_think", "glm4_7", "gemma4_v10"])
@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"minProperties": 1}, "minProperties is not supported"),
        ({"properties": {"a>": {}}}, "cannot be written"),
        ({"properties": {"a": {"$ref": "#/b"}}}, "leads to no part"),
        ({"properties": {"a": {"$ref": "#/properties/a"}}}, "over 256 references"),
        ({"properties": {"a": {"type": "string", "maxLength": "3"}}}, "must be whole numbers"),
        ({"properties": {"a": {"type": "text"}}, "required": ["a"]}, "no text would match"),
    ],
)
def test_a_schema_that_a_form_cannot_keep_to_is_refused(family, schema, message):
    with pytest.raises(ValueError, match=message):
        Exchange(family, tools=tools_of(f=schema), tool_choice="required").matcher()
