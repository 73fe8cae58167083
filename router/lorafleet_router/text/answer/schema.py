"""Reads a tool's JSON Schema, for the forms of call that are not JSON. In those, only the schema tells "3" from 3."""

import ast
import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import msgspec

from lorafleet_router.request import Json

# By the Python type of a decoded value.
TYPE_NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    dict: "object",
    list: "array",
}
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # which many templates print
MAX_LITERAL_LENGTH = 1 << 14  # characters of a value in Python's notation, which is read on the event loop
MAX_EXPANSIONS = 256  # references and branches that are followed for one value
MAX_KEYWORDS = 50_000  # in all branches of one value, with their properties and enums; this bounds the time they take


class Schema:
    """The schema of one value. Nothing has checked it, so any part may be missing or of the wrong type."""

    def __init__(self, fields: Any, root: Json) -> None:
        """`root` is the whole schema, into which references point."""
        self.fields = fields
        self.root = root
        self._members: dict[str | int, Schema] = {}  # by key or index

    def branches(self) -> list[Json]:
        """Schemas of one `type` each, with no reference or union at their top. A valid value fits one of them.

        Raises ValueError if a reference leads nowhere, or if there are too many branches.
        """
        branches: list[Json] = []
        # Each has the keywords so far, and the schemas that must also hold.
        pending: list[tuple[Json, list[Any]]] = [({}, [self.fields])]
        keywords = 0
        for _ in range(MAX_EXPANSIONS):
            merged, (fields, *others) = pending.pop()
            if fields is not False:
                fields = dict(fields) if isinstance(fields, dict) else {}
                if "const" in fields:
                    others.append({"enum": [fields.pop("const")]})
                others += _list(fields.pop("allOf", None))
                if "$ref" in fields:
                    others.append(self._resolve(fields.pop("$ref")))
                if "anyOf" in fields and "oneOf" in fields:
                    others.append({"anyOf": fields.pop("oneOf")})
                union = _list(fields.pop("anyOf", None) or fields.pop("oneOf", None))
                merged = _merge(merged, fields)
                keywords += sum(len(value) if isinstance(value, list | dict) else 1 for value in merged.values())
                if keywords > MAX_KEYWORDS or len(union) + len(others) > MAX_EXPANSIONS:
                    break
                if union:
                    pending += [(merged, [branch, *others]) for branch in reversed(union)]
                elif others:
                    pending.append((merged, others))
                else:
                    branches += _by_type(merged)
            if not pending:
                return branches
        raise ValueError(f"a value has over {MAX_EXPANSIONS} references and branches, or {MAX_KEYWORDS:,} keywords")

    @property
    def is_string(self) -> bool:
        return self._types == {"string"}

    @property
    def may_be_string(self) -> bool:
        return "string" in self._types or not self._types

    def of_property(self, key: str) -> "Schema":
        if key not in self._members:
            objects = [branch for branch in self._known_branches if branch["type"] == "object"]
            listed = [properties_of(branch)[key] for branch in objects if key in properties_of(branch)]
            self._members[key] = self._any_of(listed or [branch.get("additionalProperties") for branch in objects])
        return self._members[key]

    def of_item(self, index: int) -> "Schema":
        arrays = [branch for branch in self._known_branches if branch["type"] == "array"]
        prefixes = [_list(branch.get("prefixItems")) for branch in arrays]
        index = min(index, max(map(len, prefixes), default=0))  # the items after every prefix are alike
        if index not in self._members:
            pairs = zip(arrays, prefixes, strict=True)
            schemas = [prefix[index] if index < len(prefix) else branch.get("items") for branch, prefix in pairs]
            self._members[index] = self._any_of(schemas)
        return self._members[index]

    def to_json(self, text: str) -> str:
        """The JSON of a value that was written without quotes. What is no other value that fits, is a string."""
        as_string = json.dumps(text, ensure_ascii=False)
        stripped = text.strip()
        if "string" in self._types and (text != stripped or text in self._listed_strings):
            return as_string
        as_json = PYTHON_WORDS.get(stripped, stripped)
        try:
            value = msgspec.json.decode(as_json)
        except (ValueError, RecursionError):
            is_container = "string" not in self._types and stripped.startswith(("{", "["))
            return (_python_literal_as_json(stripped) if is_container else None) or as_string
        fits = not isinstance(value, str) and any(has_type(value, name) for name in self._types)
        return as_json if fits or "string" not in self._types else as_string

    @cached_property
    def _known_branches(self) -> list[Json]:
        """A schema that cannot be read says nothing about its value."""
        try:
            return self.branches()
        except ValueError:
            return list(_by_type({}))

    @cached_property
    def _types(self) -> set[str]:
        return {branch["type"] for branch in self._known_branches}

    @cached_property
    def _listed_strings(self) -> set[str]:
        return {
            text for branch in self._known_branches if branch["type"] == "string" for text in branch.get("enum", ())
        }

    def _any_of(self, schemas: list[Any]) -> "Schema":
        return Schema({"anyOf": schemas}, self.root)

    def _resolve(self, reference: Any) -> Any:
        target: Any = self.root
        document, *steps = unquote(str(reference)).split("/")
        try:
            for step in steps:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            target = None
        if document != "#" or target is None:
            raise ValueError(f"the $ref {str(reference)[:200]!r} leads to no part of the schema")
        return target


def properties_of(fields: Json) -> Json:
    properties = fields.get("properties")
    return properties if isinstance(properties, dict) else {}


def has_type(value: Any, name: str) -> bool:
    own = TYPE_NAMES[type(value)]
    if own in ("integer", "number") and name in ("integer", "number"):
        return name == "number" or value % 1 == 0
    return own == name


def _python_literal_as_json(text: str) -> str | None:
    """Some templates print a dict or a list as Python does, so their models write it that way."""
    if len(text) > MAX_LITERAL_LENGTH:
        return None
    try:
        as_json = json.dumps(ast.literal_eval(text), ensure_ascii=False, allow_nan=False)
        as_json.encode()  # an escape may have spelled a lone surrogate
    except (SyntaxError, ValueError, TypeError, OverflowError, MemoryError, RecursionError):
        return None
    return as_json


def _merge(first: Json, second: Json) -> Json:
    """The keywords of two schemas that must both hold. Where both have the same one, the result keeps to both."""
    merged = first | second
    for key in first.keys() & second.keys():
        ours, theirs = first[key], second[key]
        if key == "properties":
            earlier = properties_of(first)
            merged[key] = earlier | {
                name: {"allOf": [earlier[name], schema]} if name in earlier else schema
                for name, schema in properties_of(second).items()
            }
        elif key == "required":
            merged[key] = _list(ours) + _list(theirs)
        elif key == "type":
            merged[key] = [name for name in _type_names(first) if name in _type_names(second)]
        elif key == "enum":
            allowed = set(map(json.dumps, _list(theirs)))
            merged[key] = [value for value in _list(ours) if json.dumps(value) in allowed]
        elif key == "items":
            merged[key] = {"allOf": [ours, theirs]}
        elif key.startswith(("min", "max")) and isinstance(ours, int | float) and isinstance(theirs, int | float):
            merged[key] = max(ours, theirs) if key.startswith("min") else min(ours, theirs)
    return merged


def _by_type(fields: Json) -> Iterator[Json]:
    names = _type_names(fields)
    for name in names:
        if name == "integer" and "number" in names:
            continue
        if "enum" not in fields:
            yield fields | {"type": name}
        elif values := [value for value in _list(fields["enum"]) if has_type(value, name)]:
            yield fields | {"type": name, "enum": values}


def _type_names(fields: Json) -> list[str]:
    given = fields.get("type", list(TYPE_NAMES.values()))
    names = given if isinstance(given, list) else [given]
    return [name for name in TYPE_NAMES.values() if name in names or (name == "integer" and "number" in names)]


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
