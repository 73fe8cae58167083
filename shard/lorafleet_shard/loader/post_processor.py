"""The special tokens that an adapter's tokenizer puts around a text, which tokenizer.json has as its post-processor."""

from collections.abc import Mapping

import msgspec

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.errors import AdapterError


class _Named(msgspec.Struct):
    """A reference to a special token."""

    id: str


class _Piece(msgspec.Struct):
    """One place in a template: a special token, or else the text itself."""

    token: _Named | None = msgspec.field(name="SpecialToken", default=None)


class _SpecialToken(msgspec.Struct):
    """The ids that a special token of a template stands for."""

    ids: list[int]


class _PostProcessor(msgspec.Struct):
    """The fields of all the types of post-processor. ByteLevel has none of them, and adds no token."""

    processors: list["_PostProcessor"] = []  # of a Sequence
    single: list[_Piece] = []  # of TemplateProcessing
    special_tokens: dict[str, _SpecialToken] = {}
    cls: tuple[str, int] | None = None  # of BertProcessing and RobertaProcessing
    sep: tuple[str, int] | None = None

    def apply(self, ids: list[int | None]) -> list[int | None]:
        """None stands for the tokens of the text."""
        for processor in self.processors:
            ids = processor.apply(ids)
        if self.cls and self.sep:
            return [self.cls[1], *ids, self.sep[1]]
        if not self.single:
            return ids
        if sum(piece.token is None for piece in self.single) != 1:
            raise ValueError("its template must hold the text once")
        pieces = [self.special_tokens[piece.token.id].ids if piece.token else ids for piece in self.single]
        return [token for piece in pieces for token in piece]


class _TokenizerFile(msgspec.Struct):
    """The part of tokenizer.json that is read here."""

    post_processor: _PostProcessor | msgspec.UnsetType | None = msgspec.UNSET


def read_text_frame(files: Mapping[str, bytes]) -> pb.TextFrame | None:
    """None if the adapter has no tokenizer.json that says."""
    try:
        text = files.get("tokenizer.json", b"{}").decode("utf-8-sig")
        processor = msgspec.json.decode(text, type=_TokenizerFile).post_processor
        if processor is msgspec.UNSET:
            return None
        ids = processor.apply([None]) if processor else [None]
        text_at = ids.index(None)
        return pb.TextFrame(before=ids[:text_at], after=ids[text_at + 1 :])  # type: ignore[arg-type]
    except (ValueError, KeyError, RecursionError) as error:
        raise AdapterError(f"the post_processor in tokenizer.json is not valid: {error!r}") from None
