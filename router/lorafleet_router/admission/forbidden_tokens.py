"""Turns `allowed_token_ids` and `bad_words` into the shard's rules. This runs on a tokenizer thread.

What is forbidden everywhere becomes a bitmask of the vocabulary. A bad word of several tokens stays a list of them,
since its last token is forbidden only after the others.
"""

import math
from itertools import chain

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.admission.sequences import end_tokens_of
from lorafleet_router.errors import RequestError
from lorafleet_router.request import MAX_BAD_WORD_TOKENS
from lorafleet_router.sampling_params import SamplingParams
from lorafleet_router.text.chat_config import ChatConfig
from lorafleet_router.text.tokenizer import Tokenizer

INVERTED_BYTES = bytes(0xFF ^ byte for byte in range(256))  # a table for `translate`


def forbidden_tokens(
    params: SamplingParams, chat_config: ChatConfig, tokenizer: Tokenizer, has_grammar: bool
) -> pb.Rules:
    """The rules for the two options. Raises a 400 if they leave nothing to write."""
    vocab = chat_config.vocab
    # A word with a token that the model lacks can never be written.
    words = [tokens for tokens in _tokenize_words(params.bad_words, tokenizer) if max(tokens) < vocab]
    long_words = [tokens for tokens in words if len(tokens) > 1]
    rules = pb.Rules(bad_word_tokens=chain.from_iterable(long_words), bad_word_lengths=map(len, long_words))
    banned = {tokens[0] for tokens in words if len(tokens) == 1}

    if params.allowed_token_ids is not None:
        allowed = set(params.allowed_token_ids) - banned
        _check_enough_left(allowed, end_tokens_of(params, chat_config, has_grammar), params.min_tokens)
        rules.allowed_bitmask = bytes(_bitmask(allowed, vocab))
    elif banned:
        rules.allowed_bitmask = bytes(_bitmask(banned, vocab).translate(INVERTED_BYTES))
    return rules


def _bitmask(tokens: set[int], vocab: int) -> bytearray:
    """A bit for each token of the vocabulary, lowest first, which is set for these."""
    bitmask = bytearray(math.ceil(vocab / 8))
    for token in tokens:
        byte, bit = divmod(token, 8)
        bitmask[byte] |= 1 << bit
    return bitmask


def _tokenize_words(words: tuple[str, ...], tokenizer: Tokenizer) -> list[tuple[int, ...]]:
    """Each word's tokens, both without and with a space before it, since most tokenizers tell those apart."""
    spellings = set()
    for word in words:
        bare = word.lstrip(" ")
        for text in (bare, f" {bare}"):
            if tokens := tokenizer.encode(text, add_special_tokens=False, limit=MAX_BAD_WORD_TOKENS):
                spellings.add(tuple(tokens))
    total = sum(map(len, spellings))
    if total > MAX_BAD_WORD_TOKENS:
        message = f"bad_words has {total:,} tokens, over the limit of {MAX_BAD_WORD_TOKENS:,}; each word counts twice"
        raise RequestError(400, message, "bad_words")
    return sorted(spellings)


def _check_enough_left(allowed: set[int], end_tokens: frozenset[int], min_tokens: int) -> None:
    if not allowed:
        raise RequestError(400, "bad_words forbids every one of allowed_token_ids; allow another token", "bad_words")
    if min_tokens and allowed <= end_tokens:
        message = f"min_tokens is {min_tokens}, but every token that is allowed ends the answer; allow another token"
        raise RequestError(400, message, "min_tokens")
