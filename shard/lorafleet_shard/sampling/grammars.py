"""Compiled grammars, and the tokens that each constrained row may take next."""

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

COMPILED_GRAMMARS = 256
_BUILDING = threading.Lock()  # a cache lets every thread that misses build a tokenizer of its own


class GrammarState:
    """One row's place in its grammar."""

    def __init__(self, rules: pb.Rules, vocab: int) -> None:
        self.matcher = compile_grammar(rules.grammar, vocab).deep_copy()
        self.own_end = rules.grammar.end_token
        self.end_tokens = rules.end_tokens[:]


def token_bitmasks(grammars: list[GrammarState | None], vocab: int) -> NDArray[np.uint8]:
    """For each row, a bit for each token that it may take, lowest first. They are computed on several cores."""
    words = np.full((len(grammars), -(-(vocab + MAX_ADDED_TOKENS) // 32)), -1, np.int32)
    bits = words.view(np.uint8)
    if lines := [(line, grammar) for line, grammar in enumerate(grammars) if grammar]:
        from llguidance.numpy import fill_next_token_bitmask_par

        fill_next_token_bitmask_par(_threads(), [(grammar.matcher, line) for line, grammar in lines], words)
    for line, grammar in lines:  # the row's own end tokens stand in for the tokenizer's
        bits[line, grammar.own_end // 8] &= 255 ^ 1 << grammar.own_end % 8
        for token in grammar.end_tokens if grammar.matcher.is_accepting() else ():
            bits[line, token // 8] |= 1 << token % 8
    return bits


def compile_grammar(grammar: pb.Grammar, vocab: int) -> "LLMatcher":
    """Not to be advanced. Compiling releases the GIL, so steps go on meanwhile."""
    return _compile(grammar.lark, grammar.tokenizer_file, grammar.end_token, vocab)


@lru_cache(COMPILED_GRAMMARS)
def _compile(lark: str, tokenizer_file: str, end_token: int, vocab: int) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    with _BUILDING:
        tokenizer = _tokenizer(tokenizer_file, end_token, vocab)
    matcher = LLMatcher(tokenizer, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # a grammar that allows no text fails here
    return matcher


@cache
def _threads() -> "LLExecutor":
    from llguidance import LLExecutor

    return LLExecutor()


@cache
def _tokenizer(file: str, end_token: int, vocab: int) -> "LLTokenizer":
    """The base's serves every adapter. Their added tokens have no text in it, so a grammar can only name them by id."""
    from llguidance import LLTokenizer

    return LLTokenizer(Path(file).read_text("utf-8"), n_vocab=vocab + MAX_ADDED_TOKENS, eos_token=end_token)
