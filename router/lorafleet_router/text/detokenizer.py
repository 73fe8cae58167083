"""Incremental detokenisation: token by token to text, such that the pieces join to exactly one decode of all ids."""

import codecs

from lorafleet_router.text.tokenizer import Tokenizer


class ByteLevelDetokenizer:
    """Tokens are stretches of one UTF-8 stream. Only an unfinished character waits."""

    held = ""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._piece = tokenizer.piece
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def push(self, token: int) -> str:
        return self._decode(self._piece(token)[0])

    def flush(self) -> str:
        return self._decode(b"", True)

    def spell(self, text: str) -> str:
        """Takes a special token that is to be shown, as this text."""
        return self.flush() + text


class ByteFallbackDetokenizer:
    """Tokens are text, apart from runs of single bytes, as in SentencePiece.

    One invalid byte turns its whole run into U+FFFD, so a run waits until it ends or is known to be invalid.
    """

    def __init__(self, tokenizer: Tokenizer, continues: bool) -> None:
        self.held = ""  # what `flush` would add, if that is valid text
        self._tokenizer = tokenizer
        self._continues = continues
        self._run: list[int] = []
        self._valid = True

    def push(self, token: int) -> str:
        piece, is_byte = self._tokenizer.piece(token)
        if is_byte:
            return self._push_byte(token)
        if not piece:
            return ""
        text = self.flush()
        text += piece.decode() if self._continues else self._tokenizer.decode([token], continues=False)
        self._continues = True
        self._valid = True
        return text

    def flush(self) -> str:
        if not self._run:
            return ""
        text = self._tokenizer.decode(self._run, self._continues)
        self._run = []
        self.held = ""
        self._continues = True
        return text

    def spell(self, text: str) -> str:
        """Takes a special token that is to be shown, as this text."""
        text = self.flush() + text
        self._continues = True
        self._valid = True
        return text

    def _push_byte(self, token: int) -> str:
        if not self._valid:
            return "\ufffd"
        self._run.append(token)
        run = b"".join(self._tokenizer.piece(byte)[0] for byte in self._run)
        try:
            _, used = codecs.utf_8_decode(run, "strict", False)
        except UnicodeDecodeError:
            self._valid = False
            return self.flush()
        self.held = self._tokenizer.decode(self._run, self._continues) if used == len(run) else ""
        return ""


def detokenizer(tokenizer: Tokenizer, continues: bool) -> ByteLevelDetokenizer | ByteFallbackDetokenizer:
    """With `continues`, the text carries on from a prompt, and keeps a leading space."""
    return ByteLevelDetokenizer(tokenizer) if tokenizer.byte_level else ByteFallbackDetokenizer(tokenizer, continues)
