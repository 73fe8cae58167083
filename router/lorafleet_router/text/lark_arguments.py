"""Grammars for the arguments of a call in the forms that are not JSON: Qwen's tags, GLM's and Gemma's.

llguidance compiles a JSON Schema only to JSON. So objects and bare strings are written out here, and it is left the
parts that are JSON in these forms too. A grammar may allow fewer values than the schema does, but no others.
"""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from lorafleet_router.request import Json
from lorafleet_router.text.answer import markers
from lorafleet_router.text.answer.arguments import MAX_KEY_LENGTH
from lorafleet_router.text.answer.schema import Schema, properties_of
from lorafleet_router.text.lark_rules import ANY_TEXT, NAMED_SCHEMAS, Rules, one_of, pattern

UNSUPPORTED = {
    *("not", "if", "contains", "uniqueItems", "unevaluatedItems", "unevaluatedProperties", "patternProperties"),
    *("propertyNames", "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
}
LISTED_KEY = re.compile(rf"(?!\s)[^<>\n:,{{}}]{{1,{MAX_KEY_LENGTH}}}")  # what every form's parser reads back
LONG_STRING = 256  # a maxLength; at 5,000, `text_until` runs into llguidance's limit on its lexer's size
OTHER_KEY = "/[A-Za-z_][A-Za-z0-9_-]{0,63}/"
PYTHON_WORDS = {"boolean": ['"True"', '"False"'], "null": ['"None"']}  # which many templates print
# The formats that are enforced on a bare string.
_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_LEAP_DAY = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
FORMATS = {
    "date": f"{_DATE}|{_LEAP_DAY}",
    "time": _TIME,
    "date-time": f"({_DATE}|{_LEAP_DAY})T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


class _Member(NamedTuple):
    """One property of an object, or all those that the schema does not list."""

    key: str  # a terminal's expression
    schema: Schema
    repeats: str  # "" if it is required, "?" if it is optional, and "*" for the unlisted ones


def qwen_arguments(rules: Rules, schema: Schema) -> str:
    def parameter(key: str, value: Schema) -> str:
        opening = rules.terminal(f'{json.dumps(markers.PARAMETER)} ({key}) ">\\n"')
        closing = f"\n{markers.PARAMETER_END}\n"
        return f"{opening} {_bare_value(rules, value, closing)}"

    return _tagged_object(rules, schema, parameter)


def glm_arguments(rules: Rules, schema: Schema) -> str:
    """GLM-4.5 puts each tag on a line of its own, and later models do not."""

    def parameter(key: str, value: Schema) -> str:
        opening = f"{rules.marker(markers.ARG_KEY)} {rules.text_until(markers.ARG_KEY_END, key)}"
        value_rule = _bare_value(rules, value, markers.ARG_VALUE_END)
        return f'{opening} "\\n"? {rules.marker(markers.ARG_VALUE)} {value_rule} "\\n"?'

    return _tagged_object(rules, schema, parameter)


def _tagged_object(rules: Rules, schema: Schema, parameter: Callable[[str, Schema], str]) -> str:
    alternatives = []
    for branch in _branches(schema):
        if "enum" in branch:
            raise ValueError("a tool's parameters cannot be an enum or a const in this model's form of calls")
        members = _members(branch, schema.root)
        parts = [f"({parameter(member.key, member.schema)}){member.repeats}" for member in members]
        alternatives.append(rules.rule(" ".join(parts) or '""'))
    return one_of(alternatives)


def _bare_value(rules: Rules, schema: Schema, closer: str) -> str:
    """A string as it is, or any other value as JSON, and then `closer`."""
    alternatives = []
    for branch in _branches(schema, checked_types=("string",)):
        if branch["type"] == "string":
            alternatives.append(_string_until(rules, branch, closer))
        else:
            words = [] if "enum" in branch else PYTHON_WORDS.get(branch["type"], [])
            value = one_of([rules.json(_standalone(branch, schema.root)), *words])
            alternatives.append(f"{value} {rules.marker(closer)}")
    return one_of(alternatives)


class GemmaValues:
    """The rules for the values of one tool's schema, in Gemma's notation."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._quote = rules.marker(markers.GEMMA_QUOTE)
        self._names: dict[str, str] = {}  # of the rule for each schema, so that a recursive schema has an end

    def value(self, schema: Schema) -> str:
        key = json.dumps(schema.fields)
        if key not in self._names:
            self._names[key] = self._rules.new_name()
            alternatives = [self._branch(branch, schema.root) for branch in _branches(schema)]
            self._rules.rule(one_of(alternatives), self._names[key])
        return self._names[key]

    def _branch(self, branch: Json, root: Json) -> str:
        if branch["type"] == "string":
            return f"{self._quote} {_string_until(self._rules, branch, markers.GEMMA_QUOTE)}"
        if branch["type"] not in ("object", "array"):
            return self._rules.json(_standalone(branch, root))
        if "enum" in branch:
            return one_of([self.value(Schema(_schema_of(value), root)) for value in branch["enum"]])
        return self._object(branch, root) if branch["type"] == "object" else self._array(branch, root)

    def _object(self, branch: Json, root: Json) -> str:
        """Gemma's template sorts the keys, so the model has learnt them in that order."""
        members = _members(branch, root, order=str.lower)
        # Built from the last member back. `first` is for a member with none before it, and `later` has a comma.
        first = later = '""'
        for member in reversed(members):
            key = self._rules.terminal(f'({member.key}) ":"')
            pair = f"{key} {self.value(member.schema)}"
            with_this = self._rules.rule(f'("," {pair}){member.repeats} {later}')
            from_this = f"{pair} {with_this if member.repeats == '*' else later}"
            first = self._rules.rule(f"{from_this} | {first}" if member.repeats else from_this)
            later = with_this
        return f'"{{" {first} "}}"'

    def _array(self, branch: Json, root: Json) -> str:
        fewest, most = _bounds(branch, "Items")
        prefix = branch.get("prefixItems", [])
        if not isinstance(prefix, list) or isinstance(branch.get("items"), list):
            raise ValueError("prefixItems must be a list of schemas, and items one schema")
        if branch.get("items") is False:
            most = len(prefix) if most is None else min(most, len(prefix))
        if most is not None and most < fewest:
            raise ValueError("no text would match it")
        if most == 0:
            return '"[" "]"'
        leading = [self.value(Schema(fields, root)) for fields in (prefix or [branch.get("items")])[:most]]
        items = ' "," '.join(leading)
        if most != len(leading):
            counts = f"{max(0, fewest - len(leading))},{'' if most is None else most - len(leading)}"
            items += f' ("," {self.value(Schema(branch.get("items"), root))}){{{counts}}}'
        return f'"[" ({items}){"" if fewest else "?"} "]"'


def _branches(schema: Schema, checked_types: tuple[str, ...] = ("string", "object", "array")) -> list[Json]:
    """llguidance checks the keywords of the other types itself."""
    branches = schema.branches()
    for branch in branches:
        unsupported = [key for key in branch if key in UNSUPPORTED and (key, branch[key]) != ("uniqueItems", False)]
        if unsupported and branch["type"] in checked_types:
            raise ValueError(f"the keyword {unsupported[0]} is not supported in this model's form of calls")
    return branches


def _members(branch: Json, root: Json, order: Callable[[str], str] | None = None) -> list[_Member]:
    """Where a schema lists properties, others are allowed only if it says so."""
    required = branch.get("required", [])
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        raise ValueError("required must be a list of names")
    others = branch.get("additionalProperties", True)
    properties = properties_of(branch)
    properties = properties | {key: others for key in required if key not in properties}
    required_keys = set(required)
    members = []
    for key in sorted(properties, key=order) if order else properties:
        if not LISTED_KEY.fullmatch(key):
            raise ValueError(f"the name {key[:200]!r} cannot be written in this model's form of calls")
        schema = Schema(properties[key], root)
        if key in required_keys or schema.branches():
            members.append(_Member(json.dumps(key), schema, "" if key in required_keys else "?"))
    if others is not False and ("additionalProperties" in branch or "properties" not in branch):
        unlisted = f"{OTHER_KEY} & ~{one_of(list(map(json.dumps, properties)))}" if properties else OTHER_KEY
        members.append(_Member(unlisted, Schema(others, root), "*"))
    return members


def _string_until(rules: Rules, branch: Json, closer: str) -> str:
    if (_bounds(branch, "Length")[1] or 0) > LONG_STRING:
        return rules.long_text_until(closer, _string(branch))
    return rules.text_until(closer, _string(branch), without=(closer.strip(),))


def _string(branch: Json) -> str:
    """A terminal's expression for the strings that fit, without quotes or escapes."""
    conditions = []
    if "enum" in branch:
        conditions.append(one_of([json.dumps(text, ensure_ascii=False) for text in branch["enum"]]))
    shortest, longest = _bounds(branch, "Length")
    if shortest or longest is not None:
        conditions.append(f"/(?s:.{{{shortest},{'' if longest is None else longest}}})/")
    if "pattern" in branch:  # which may match anywhere in the string, unless it is anchored
        expression = str(branch["pattern"])
        before = "" if re.search(r"(?<!\[)\^", expression) else "(?s:.*)"
        after = "" if "$" in expression else "(?s:.*)"
        conditions.append(pattern(f"{before}(?:{expression}){after}"))
    if expression := FORMATS.get(str(branch.get("format")), ""):
        conditions.append(pattern(expression))
    return " & ".join(conditions) or ANY_TEXT


def _bounds(branch: Json, what: str) -> tuple[int, int | None]:
    low = branch.get(f"min{what}", 0)
    high = branch.get(f"max{what}")
    if any(not isinstance(bound, int | float) or bound < 0 or bound % 1 for bound in (low, high or 0)):
        raise ValueError(f"min{what} and max{what} must be whole numbers of at least 0")
    return int(low), None if high is None else int(high)


def _schema_of(value: Any) -> Json:
    """A schema that only this value fits."""
    if isinstance(value, dict):
        properties = {key: _schema_of(member) for key, member in value.items()}
        return {"type": "object", "properties": properties, "required": list(value)}
    if isinstance(value, list):
        return {"type": "array", "prefixItems": list(map(_schema_of, value)), "items": False, "minItems": len(value)}
    return {"const": value}


def _standalone(branch: Json, root: Json) -> Json:
    """A part of a schema as a schema of its own. If it has references, it takes the whole along for them."""
    branch = {key: value for key, value in branch.items() if key not in ("$defs", "definitions")}
    if '"$ref"' not in json.dumps(branch):
        return branch
    moved: Json = _with_moved_references(branch | {"$defs": {"root": root}})
    return moved


def _with_moved_references(part: Any) -> Any:
    if isinstance(part, list):
        return list(map(_with_moved_references, part))
    if not isinstance(part, dict):
        return part
    moved: Json = {}
    for key, value in part.items():
        if key == "$ref" and isinstance(value, str):
            moved[key] = value.replace("#", "#/$defs/root", 1)
        elif key in NAMED_SCHEMAS and isinstance(value, dict):
            moved[key] = {name: _with_moved_references(schema) for name, schema in value.items()}
        elif key != "$id":  # which would change what the references are relative to
            moved[key] = value if key in ("const", "enum") else _with_moved_references(value)
    return moved
