"""The base model's tokenizer, and what each token adds to a text."""

import copy
import re
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from pathlib import Path
from typing import Self

import tokenizers

from lorafleet_router.errors import StartError
from lorafleet_router.text.token_overlay import AddedToken, BaseVocabulary, Encoding, TokenOverlay

# Byte-level tokenizers write each byte as a visible character: itself if it is one, else the next from 256 up.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(b): b for b in _VISIBLE} | {chr(256 + i): b for i, b in enumerate(sorted({*range(256)} - {*_VISIBLE}))}
FIRST_SAMPLE_CHARACTERS = 8  # of a long text that are encoded at first, for each token that is allowed
CUT_MARGIN_TOKENS = 64  # more than cutting a text at an arbitrary character could add to its tokens
MAX_PLAIN_TOKENS = 1 << 16  # `is_plain` gives up on a longer text
EXTENDED_TOKENIZERS = 256  # in an LRU cache; each is small, and quick to make again


class Tokenizer:
    """Wraps a `tokenizers.Tokenizer` with bounded encoding, bytes for each token, and adapters' added tokens."""

    def __init__(self, inner: tokenizers.Tokenizer) -> None:
        inner.no_truncation()  # a trainer's settings are often saved into the file
        inner.no_padding()
        self._inner: tokenizers.Tokenizer | TokenOverlay = inner
        self._base = BaseVocabulary(inner)
        self._own: dict[int, AddedToken] = {}  # an adapter's added tokens, by id
        decoder = repr(inner.decoder)
        self.byte_level = "ByteLevel" in decoder
        self._byte_fallback = "ByteFallback" in decoder
        # A token to put before others, so that they are decoded as in the middle of a text.
        self._anchor = inner.encode("0", add_special_tokens=False).ids[-1:]
        self.piece: Callable[[int], tuple[bytes, bool]] = cache(self._piece)
        self._extended = lru_cache(EXTENDED_TOKENIZERS)(self._extend)
        self._size = inner.get_vocab_size()

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / "tokenizer.json"
        try:
            return cls(tokenizers.Tokenizer.from_file(str(path)))
        except Exception as error:  # tokenizers raises nothing narrower
            raise StartError(f"cannot read {path}: {error}") from None

    @classmethod
    def of_numbers(cls, vocab: int) -> Self:
        """For random weights with no tokenizer: a token's text is its id, and any other word is token 0."""
        inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(vocab)}, "0"))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        return cls(inner)

    def own_tokens(self, listed: Iterable[AddedToken], has_flags: bool) -> tuple[AddedToken, ...]:
        """Those of an adapter's added tokens that the base lacks or, if the list `has_flags`, treats differently."""
        own = []
        for token in listed:
            inherited = self._base.added.get(token.id)
            if inherited and inherited.content == token.content:
                # Transformers makes a token special if a config names it, whatever tokenizer.json says.
                token = token._replace(special=token.special or inherited.special) if has_flags else inherited
            if token != inherited:
                own.append(token)
        return tuple(own)

    def check_tokens(self, added: tuple[AddedToken, ...], plain: int) -> None:
        """Raises ValueError unless `with_tokens` can make the tokenizer that has these added and plain tokens."""
        if plain > self._size - len(self._base.added):
            raise ValueError(
                "its tokenizer.json has a larger vocabulary than the base's; only added tokens are supported"
            )
        free = self._size  # the next id that no token has
        seen = set()
        for token in added:
            known_id = self.token_id(token.content)
            may_be_new = token.id == free or token.id in self._base.added
            fits = may_be_new if known_id is None else known_id == token.id
            if not fits or not token.content or token.content in seen:
                raise ValueError(f"its added token {token.content[:200]!r} cannot have id {token.id} in this tokenizer")
            if token.id == free:
                free += 1
            seen.add(token.content)

    def with_tokens(self, added: tuple[AddedToken, ...]) -> "Tokenizer":
        """This tokenizer with an adapter's added tokens. The two share everything else."""
        return self._extended(added) if added else self

    def encode(self, text: str, add_special_tokens: bool, limit: int) -> list[int] | None:
        """None if a first part of the text is already well over `limit` tokens. Releases the GIL."""
        size = FIRST_SAMPLE_CHARACTERS * limit + 1024
        while True:
            [encoding] = self._inner.encode_batch_fast([text[:size]], add_special_tokens=add_special_tokens)
            if size >= len(text):
                return list(encoding.ids)
            if len(encoding.ids) > limit + CUT_MARGIN_TOKENS:
                return None
            size *= 2

    def encode_truncated(self, text: str, add_special_tokens: bool, count: int, keeps_start: bool) -> list[int]:
        """At most `count` tokens of the text's start or end. As in Transformers, those added around it stay."""
        size = FIRST_SAMPLE_CHARACTERS * count + 1024
        while True:  # encodes ever more of the text, until that has enough tokens or is all of it
            encoding = self.encode_with_offsets(text[:size] if keeps_start else text[-size:], add_special_tokens)
            if len(encoding.ids) > count + CUT_MARGIN_TOKENS or size >= len(text):
                break
            size *= 2
        ids: list[int] = encoding.ids
        is_added = encoding.special_tokens_mask
        if all(is_added):
            return ids[:count]
        start = is_added.index(0)
        stop = len(ids) - is_added[::-1].index(0)
        room = max(0, count - start - (len(ids) - stop))
        kept = ids[start:stop][:room] if keeps_start else ids[max(start, stop - room) : stop]
        return [*ids[:start], *kept, *ids[stop:]][:count]

    def encode_with_offsets(self, text: str, add_special_tokens: bool) -> tokenizers.Encoding | Encoding:
        """With each token's offsets, in characters."""
        return self._inner.encode_batch([text], add_special_tokens=add_special_tokens)[0]

    def is_plain(self, text: str) -> bool:
        """Whether its tokens are known to spell the same text, with no added token among them."""
        ids = self.encode(text, add_special_tokens=False, limit=MAX_PLAIN_TOKENS)
        if ids is None or not (self._base.added.keys().isdisjoint(ids) and self._own.keys().isdisjoint(ids)):
            return False
        return self.decode(ids, continues=False) == text

    def is_special(self, token_id: int) -> bool:
        token = self._own.get(token_id) or self._base.added.get(token_id)
        return token is not None and token.special

    def id_to_token(self, token_id: int) -> str:
        """The token as the vocabulary has it."""
        return self._inner.id_to_token(token_id) or ""

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self._inner.token_to_id(token)
        return token_id

    def decode(self, ids: list[int], continues: bool, special: bool = False) -> str:
        """Many tokenizers drop a text's first space. With `continues`, the ids are not at the start of one."""
        before = self._anchor if continues else []
        text: str = self._inner.decode(before + ids, skip_special_tokens=not special)
        return text[len(self._inner.decode(before)) :]

    def token_bytes(self, token_id: int) -> bytes:
        """A token as logprobs show it, special ones included."""
        return self.id_to_token(token_id).encode() if self.is_special(token_id) else self.piece(token_id)[0]

    def token_text(self, token_id: int) -> str:
        """`token_bytes` as text. Part of a character is shown as escapes, so that two such tokens stay apart."""
        return self.token_bytes(token_id).decode(errors="backslashreplace")

    def _extend(self, added: tuple[AddedToken, ...]) -> "Tokenizer":
        overlay = TokenOverlay(self._base, added)
        extended = copy.copy(self)
        extended._inner = overlay
        extended._own = overlay.own
        # All adapters share the base's cache of pieces, which grows to the size of the vocabulary.
        own_pieces = {token_id: extended._piece(token_id) for token_id in overlay.own}
        extended.piece = lambda token_id: own_pieces.get(token_id) or self.piece(token_id)
        return extended

    def _piece(self, token_id: int) -> tuple[bytes, bool]:
        """The bytes that it adds in the middle of a text, and whether it is a byte-fallback token."""
        token = self._inner.id_to_token(token_id)
        if token is None or self.is_special(token_id):
            return b"", False
        if self.byte_level:
            return bytes(map(_BYTES.__getitem__, token)) if _BYTES.keys() >= set(token) else token.encode(), False
        if self._byte_fallback and re.fullmatch("<0x[0-9A-Fa-f]{2}>", token):
            return bytes.fromhex(token[3:5]), True
        return self.decode([token_id], continues=True).encode(), False
