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

    vocab: dict[str, int] | list[Any] = []  # a Unigram model has a list, in the order of the ids


class _TokenLists(msgspec.Struct):
    """The fields of tokenizer.json and tokenizer_config.json that list tokens."""

    added_tokens: list[_Token] = []
    added_tokens_decoder: dict[int, _Token] = {}
    model: _Model | str | None = None


def read_added_tokens(files: Mapping[str, bytes]) -> tuple[list[pb.AddedToken], int]:
    """The added tokens in the order of their ids, and how many ordinary tokens tokenizer.json has beside them."""
    ordinary_ids: set[int] = set()
    tokens: dict[int, _Token] = {}
    # Where two files describe the same id, the later one wins, since it says more about the token.
    for name in ("added_tokens.json", "tokenizer.json", "tokenizer_config.json"):
        try:
            fields = json.loads(files.get(name, b"{}"))
            if name == "added_tokens.json":
                ids = msgspec.convert(fields, dict[str, int])
                tokens |= {token_id: _Token(text) for text, token_id in ids.items()}
            else:
                lists = msgspec.convert(fields, _TokenLists, strict=False)
                tokens |= {token.id: token for token in lists.added_tokens} | lists.added_tokens_decoder
                if isinstance(lists.model, _Model):
                    vocab = lists.model.vocab
                    ordinary_ids = set(vocab.values() if isinstance(vocab, dict) else range(len(vocab)))
            # This is inside the loop so that an id that protobuf cannot hold is blamed on the file that has it.
            added = [pb.AddedToken(**asdict(replace(tokens[token_id], id=token_id))) for token_id in sorted(tokens)]
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise AdapterError(f"{name} is not valid: {error}") from None
    return added, len(ordinary_ids - tokens.keys())
