"""Lets 2.0 stand for 2. JSON has one kind of number, and many clients write an integer that they computed that way."""

from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from lorafleet_router.request import MAX_MESSAGES

T = TypeVar("T")

_type_info = cache(inspect.type_info)


def whole_floats_as_ints(fields: Any, kind: type) -> Any:
    """A copy of decoded JSON with integers wherever `kind` asks for one. Free JSON, such as a schema, is left alone."""
    return _convert(fields, _type_info(kind))


def _convert(value: Any, info: inspect.Type) -> Any:
    members = info.types if isinstance(info, inspect.UnionType) else (info,)
    for member in members:
        if isinstance(value, float) and isinstance(member, inspect.IntType):
            return _to_integers(value, int)
        if isinstance(value, dict) and isinstance(member, inspect.StructType):
            present = [field for field in member.fields if field.encode_name in value]
            return value | {field.encode_name: _convert(value[field.encode_name], field.type) for field in present}
        if isinstance(value, list) and isinstance(member, inspect.ListType | inspect.VarTupleType):
            return _convert_items(value, member.item_type)
    return value


def _convert_items(items: list[Any], info: inspect.Type) -> list[Any]:
    """A prompt may list a million numbers, so those are converted in one call."""
    if set(map(type, items)) <= {int, float}:
        return _to_integers(items, list[int]) if isinstance(_convert(0.0, info), int) else items
    if len(items) > MAX_MESSAGES:  # no other list is valid at this length, and walking it would stall the event loop
        return items
    return [_convert(item, info) if isinstance(item, list | dict) else item for item in items]


def _to_integers(numbers: T, kind: Any) -> T:
    """msgspec's lax mode takes a float only if it is whole, and small enough to be exact. Any other stays as it is."""
    try:
        converted: T = msgspec.convert(numbers, kind, strict=False)
    except msgspec.ValidationError:
        return numbers
    return converted
