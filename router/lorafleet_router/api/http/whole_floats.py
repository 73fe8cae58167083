"""Lets 2.0 stand for 2. JSON has one kind of number, and many clients write an integer that they computed that way."""

from functools import cache
from typing import Any

from msgspec import inspect

MAX_EXACT_FLOAT = 2**53  # a larger float may be another integer than the one that the client meant

_type_info = cache(inspect.type_info)


def whole_floats_as_ints(fields: Any, kind: type) -> Any:
    """A copy of decoded JSON with integers wherever `kind` asks for one. Free JSON, such as a schema, is left alone."""
    return _convert(fields, _type_info(kind))


def _convert(value: Any, info: inspect.Type) -> Any:
    members = info.types if isinstance(info, inspect.UnionType) else (info,)
    for member in members:
        if isinstance(value, float) and isinstance(member, inspect.IntType):
            return _whole(value)
        if isinstance(value, dict) and isinstance(member, inspect.StructType):
            present = [field for field in member.fields if field.encode_name in value]
            return value | {field.encode_name: _convert(value[field.encode_name], field.type) for field in present}
        if isinstance(value, list) and isinstance(member, inspect.ListType | inspect.VarTupleType):
            return _convert_items(value, member.item_type)
    return value


def _convert_items(items: list[Any], info: inspect.Type) -> list[Any]:
    """A prompt may list a million numbers, so their type is looked at only once."""
    if isinstance(_convert(0.0, info), int):
        items = [_whole(item) if type(item) is float else item for item in items]
    return [_convert(item, info) if isinstance(item, (list, dict)) else item for item in items]


def _whole(number: float) -> int | float:
    return int(number) if number.is_integer() and abs(number) <= MAX_EXACT_FLOAT else number
