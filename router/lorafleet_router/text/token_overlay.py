"""An adapter's added tokens, laid over the base's tokenizer without copying it.

A tokenizer first splits a text at its added tokens, and its model then encodes what lies between them. The model is the
large part, and the library lets several tokenizers share one. So an adapter gets a tokenizer of its own around the
base's model, in which the library itself applies each token's flags. Two things are left to do here:

- The library numbers added tokens as it likes, so its ids are translated to the adapter's.
- A base may have thousands of placeholders, such as Gemma's `<unused17>`, which would make each such tokenizer slow to
  build. One is included only for a text that has it.
"""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import tokenizers

from lorafleet_router.errors import RequestError, quoted

# A number in brackets. The opening bracket occurs only once, so two such tokens cannot overlap in a text.
_PLACEHOLDER = re.compile(r"([<\[][^<\[0-9]*)[0-9]+([^<\[0-9]+)")


class AddedToken(NamedTuple):
    """A token that is added to the vocabulary, with the fields that tokenizer.json has for it."""

    id: int
    content: str
    special: bool
    lstrip: bool
    rstrip: bool
    single_word: bool
    normalized: bool


class Encoding(NamedTuple):
    """The fields of a `tokenizers.Encoding` that the router reads."""

    ids: list[int]
    offsets: list[tuple[int, int]]
    special_tokens_mask: list[int]  # 1 for a token that was put around the text


class BaseVocabulary:
    """The base's tokenizer, with its added tokens sorted into placeholders and others. All overlays share this."""

    def __init__(self, inner: tokenizers.Tokenizer) -> None:
        self.inner = inner
        self.added = {
            token_id: AddedToken(token_id, *(getattr(token, name) for name in AddedToken._fields[1:]))
            for token_id, token in inner.get_added_tokens_decoder().items()
        }
        self.special_texts = {token.content for token in self.added.values() if token.special}
        self.usual: list[AddedToken] = []
        self._placeholders: dict[str, AddedToken] = {}
        shapes = set()
        for token in self.added.values():
            if not token.normalized and (match := _PLACEHOLDER.fullmatch(token.content)):
                self._placeholders[token.content] = token
                shapes.add(f"{re.escape(match[1])}[0-9]+{re.escape(match[2])}")
            else:
                self.usual.append(token)
        self._patterns = [re.compile(shape) for shape in shapes]

    def placeholders_in(self, text: str) -> list[AddedToken]:
        found = {match[0] for pattern in self._patterns for match in pattern.finditer(text)}
        return [self._placeholders[content] for content in found & self._placeholders.keys()]


class TokenOverlay:
    """Stands in for the adapter's whole `tokenizers.Tokenizer`, with those of its methods that the router calls.

    An adapter's token may take the id of one of the base's added tokens, as with Llama 3's reserved ones.
    """

    def __init__(self, base: BaseVocabulary, added: Iterable[AddedToken]) -> None:
        self.own = {token.id: token for token in added}
        self._base = base
        self._ids = {token.content: token.id for token in self.own.values()}
        self._special_texts = {token.content for token in self.own.values() if token.special}
        self._usual = self._build(placeholders=[])
        # The old names of renamed tokens, if the shared model has them too, and so could still produce them.
        old_names = {token_id: base.inner.model.id_to_token(token_id) for token_id in self.own}
        self._retired = {i: name for i, name in old_names.items() if name not in (None, self.own[i].content)}

    def encode_batch_fast(self, texts: list[str], add_special_tokens: bool) -> list[Encoding]:
        return [self._encode(text, add_special_tokens, with_offsets=False) for text in texts]

    def encode_batch(self, texts: list[str], add_special_tokens: bool) -> list[Encoding]:
        return [self._encode(text, add_special_tokens, with_offsets=True) for text in texts]

    def decode(self, ids: list[int], skip_special_tokens: bool = True) -> str:
        tokens = [token for token in map(self.id_to_token, ids) if token is not None]
        if skip_special_tokens:
            tokens = [token for token in tokens if not self._is_special(token)]
        decoder = self._base.inner.decoder
        return " ".join(tokens) if decoder is None else str(decoder.decode(tokens))

    def id_to_token(self, token_id: int) -> str | None:
        if own := self.own.get(token_id):  # the library knows whether the token is spelt in its normalised form
            inner = self._usual[0]
            return str(inner.id_to_token(inner.token_to_id(own.content)))
        token: str | None = self._base.inner.id_to_token(token_id)
        return token

    def token_to_id(self, token: str) -> int | None:
        if token in self._ids:
            return self._ids[token]
        token_id: int | None = self._base.inner.token_to_id(token)
        return None if token_id in self.own else token_id

    def _is_special(self, token: str) -> bool:
        return token in self._special_texts or token in self._base.special_texts

    def _encode(self, text: str, add_special_tokens: bool, with_offsets: bool) -> Encoding:
        placeholders = self._base.placeholders_in(text)
        inner, real_ids = self._build(placeholders) if placeholders else self._usual
        encode = inner.encode_batch if with_offsets else inner.encode_batch_fast
        try:
            [encoding] = encode([text], add_special_tokens=add_special_tokens)
        except BaseException as error:  # a panic in Rust is no `Exception`, and its class cannot be imported
            # It comes when one token strips the spaces that another consists of.
            message = f"this adapter's added tokens cannot split the text ({error}); check their lstrip and rstrip"
            raise RequestError(400, message) from None
        mask = encoding.special_tokens_mask
        ids = encoding.ids
        if self._retired:
            self._check_not_retired(token_id for token_id, around in zip(ids, mask, strict=True) if not around)
        ids = [i if around else real_ids.get(i, i) for i, around in zip(ids, mask, strict=True)]
        return Encoding(ids, encoding.offsets if with_offsets else [], mask)

    def _check_not_retired(self, ids: Iterable[int]) -> None:
        """Only a model that takes whole words from its vocabulary, as Unigram does, makes such a token of a text."""
        if retired := self._retired.keys() & ids:
            name = quoted(self._retired[min(retired)])
            raise RequestError(400, f"the text has {name}, a token that this adapter has renamed; leave it out")

    def _build(self, placeholders: list[AddedToken]) -> tuple[tokenizers.Tokenizer, Mapping[int, int]]:
        """A tokenizer around the base's model, and the real id for each id that it gives to an added token."""
        base = self._base.inner
        inner = tokenizers.Tokenizer(base.model)
        for part in ("normalizer", "pre_tokenizer", "post_processor"):
            if (value := getattr(base, part)) is not None:
                setattr(inner, part, value)
        inherited = [token for token in (*self._base.usual, *placeholders) if token.id not in self.own]
        tokens = sorted([*inherited, *self.own.values()])
        inner.add_tokens([_for_library(token) for token in tokens])
        return inner, {inner.token_to_id(token.content): token.id for token in tokens}


def _for_library(token: AddedToken) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(
        token.content,
        special=token.special,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        single_word=token.single_word,
        normalized=token.normalized,
    )
