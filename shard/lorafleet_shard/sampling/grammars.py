"""Structured output with llguidance: compiled grammars, and the tokens that each constrained row may take next."""

import math
import threading
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from lorafleet_proto import MAX_ADDED_TOKENS
from lorafleet_proto import shard_pb2 as pb

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

COMPILED_GRAMMARS = 256  # how many of the most recently used are kept
# `functools.cache` would let every thread that misses build a tokenizer of its own, which is slow.
_TOKENIZER_LOCK = threading.Lock()


class GrammarState:
    """One row's place in its grammar."""

    def __init__(self, rules: pb.Rules, vocab_size: int) -> None:
        self.matcher = compile_grammar(rules.grammar, vocab_size).deep_copy()
        self.base_end_token = rules.grammar.end_token  # the one with which llguidance ends a text
        self.end_tokens = rules.end_tokens[:]  # those that end this row, which its adapter or request may have chosen


def token_bitmasks(grammars: list[GrammarState | None], vocab_size: int) -> NDArray[np.uint8]:
    """For each row, a bit for each token that it may take next, lowest first. A row with no grammar may take any.

    The masks are computed on several cores.
    """
    num_words = math.ceil((vocab_size + MAX_ADDED_TOKENS) / 32)
    words = np.full((len(grammars), num_words), -1, np.int32)
    bitmasks = words.view(np.uint8)
    constrained = [(row, grammar) for row, grammar in enumerate(grammars) if grammar]
    if constrained:
        from llguidance.numpy import fill_next_token_bitmask_par

        fill_next_token_bitmask_par(_executor(), [(grammar.matcher, row) for row, grammar in constrained], words)
    for row, grammar in constrained:  # the row's own end tokens stand in for the base model's
        byte, bit = divmod(grammar.base_end_token, 8)
        bitmasks[row, byte] &= 0xFF ^ (1 << bit)
        if grammar.matcher.is_accepting():
            for token in grammar.end_tokens:
                byte, bit = divmod(token, 8)
                bitmasks[row, byte] |= 1 << bit
    return bitmasks


def compile_grammar(grammar: pb.Grammar, vocab_size: int) -> "LLMatcher":
    """A cached matcher at the grammar's start. It is shared, so copy it before it consumes any token.

    Compiling releases the GIL, so steps go on meanwhile.
    """
    return _compile(grammar.lark, grammar.tokenizer_file, grammar.end_token, vocab_size)


@lru_cache(COMPILED_GRAMMARS)
def _compile(lark: str, tokenizer_file: str, end_token: int, vocab_size: int) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    with _TOKENIZER_LOCK:
        tokenizer = _tokenizer(tokenizer_file, end_token, vocab_size)
    matcher = LLMatcher(tokenizer, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # a grammar that allows no text fails here
    return matcher


@cache
def _executor() -> "LLExecutor":
    """llguidance's thread pool."""
    from llguidance import LLExecutor

    return LLExecutor()


@cache
def _tokenizer(file: str, end_token: int, vocab_size: int) -> "LLTokenizer":
    """The base model's tokenizer, which serves every adapter.

    An adapter's added tokens have no text in it, so a grammar can name them only by id.
    """
    from llguidance import LLTokenizer

    return LLTokenizer(Path(file).read_text("utf-8"), n_vocab=vocab_size + MAX_ADDED_TOKENS, eos_token=end_token)
