"""What an adapter's tokenizer adds to the vocabulary, from any of the three files that record it."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.errors import AdapterError


class _Token(msgspec.Struct):
    """An added token, as the tokenizer's files record it."""

    content: str
    id: int = -1
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = True


class _Model(msgspec.Struct):
    """The part of tokenizer.json that holds the ordinary vocabulary."""

    vocab: dict[str, int] | list[Any] = []


class _TokenLists(msgspec.Struct):
    """The fields of tokenizer.json and tokenizer_config.json that list tokens."""

    added_tokens: list[_Token] = []
    added_tokens_decoder: dict[int, _Token] = {}
    model: _Model | str | None = None


def read_added_tokens(files: Mapping[str, bytes]) -> tuple[list[pb.AddedToken], int]:
    """In the order of their ids, and how many other tokens its tokenizer.json has."""
    plain: set[int] = set()
    tokens: dict[int, _Token] = {}
    for name in ("added_tokens.json", "tokenizer.json", "tokenizer_config.json"):  # the last says the most
        try:
            fields = json.loads(files.get(name, b"{}"))
            if name == "added_tokens.json":
                tokens |= {number: _Token(text) for text, number in msgspec.convert(fields, dict[str, int]).items()}
            else:
                lists = msgspec.convert(fields, _TokenLists, strict=False)
                tokens |= {token.id: token for token in lists.added_tokens} | lists.added_tokens_decoder
                if isinstance(lists.model, _Model):
                    vocab = lists.model.vocab
                    plain = set(vocab.values() if isinstance(vocab, dict) else range(len(vocab)))
            found = [pb.AddedToken(**asdict(replace(tokens[number], id=number))) for number in sorted(tokens)]
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise AdapterError(f"{name} is not valid: {error}") from None
    return found, len(plain - tokens.keys())
