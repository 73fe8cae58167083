"""Grammars compiled by llguidance, and the token masks that they give."""

import random
import re
import time
from unittest.mock import Mock

import numpy as np
import pytest
import transformers

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.text.tokenizer import Tokenizer
from lorafleet_shard.sampling.grammars import GrammarState, compile_grammar, token_bitmasks
from tests.support.server import together


def test_random_walks_match_with_a_sentencepiece_vocabulary_and_end_with_the_rows_own_token(tmp_path):
    """Such a tokenizer puts a space before a text, which must not get into the text that a grammar forces."""
    pytest.importorskip("llguidance")
    names = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), "▁", "a", "b", "▁a", "ab", "▁ab", "1"]
    merges = [("▁", "a"), ("a", "b"), ("▁a", "b")]
    transformers.LlamaTokenizer({name: i for i, name in enumerate(names)}, merges).save_pretrained(tmp_path)
    pattern = r"ab(1|é| a){3}ab ab"
    own_end = len(names) + 3  # a token that an adapter added
    grammar = pb.Grammar(lark=f"start: /{pattern}/", tokenizer_file=str(tmp_path / "tokenizer.json"), end_token=2)
    rng = random.Random(0)
    texts = set()
    for _ in range(30):
        state = GrammarState(pb.Rules(grammar=grammar, end_tokens=[own_end]), len(names))
        tokens = []
        while tokens[-1:] != [own_end]:
            state.matcher.consume_tokens(tokens[-1:])
            [mask] = token_bitmasks([state], len(names))
            tokens.append(rng.choice(np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()))
        texts.add(Tokenizer.load(tmp_path).decode(tokens[:-1], continues=True))
    assert len(texts) > 5
    assert all(re.fullmatch(pattern, text) for text in texts), texts


def test_grammars_that_arrive_together_build_one_tokenizer(tiny, tmp_path, monkeypatch):
    llguidance = pytest.importorskip("llguidance")
    file = tmp_path / "tokenizer.json"
    file.write_bytes((tiny.folder / "tokenizer.json").read_bytes())
    build = llguidance.LLTokenizer

    def build_slowly(*args, **kwargs):
        time.sleep(0.1)
        return build(*args, **kwargs)

    slow = Mock(side_effect=build_slowly)
    monkeypatch.setattr(llguidance, "LLTokenizer", slow)
    grammars = [pb.Grammar(lark=f'start: "{n}"', tokenizer_file=str(file), end_token=2) for n in range(8)]
    assert together(lambda grammar: compile_grammar(grammar, len(tiny.tokenizer)).get_error(), grammars) == [""] * 8
    assert slow.call_count == 1
