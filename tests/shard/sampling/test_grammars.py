"""Grammars compiled by llguidance, and the token masks that they give."""

import json
import random
import re

import numpy as np
import pytest
import tokenizers
import transformers

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.request import Tools
from lorafleet_router.sampling_params import Constraint
from lorafleet_router.text import lark
from lorafleet_router.text.tokenizer import Tokenizer
from lorafleet_shard.sampling.grammars import CompiledGrammars, token_bitmasks

pytest.importorskip("llguidance")
NAMES = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), "▁", "a", "b", "▁a", "ab", "▁ab", "1"]
OWN_END = len(NAMES) + 3  # an end token that an adapter added


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Of a SentencePiece tokenizer that normalises its text, and has a special token that a name can spell."""
    folder = tmp_path_factory.mktemp("tokenizer")
    merges = [("▁", "a"), ("a", "b"), ("▁a", "b")]
    tokenizer = transformers.LlamaTokenizer({name: i for i, name in enumerate(NAMES)}, merges)
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.NFC()
    tokenizer.add_special_tokens({"additional_special_tokens": ["_end_"]})
    tokenizer.save_pretrained(folder)
    return folder


def random_answers(folder, text, count):
    """The texts of random walks through the grammar, each to the row's own end token."""
    grammars = CompiledGrammars(len(NAMES))
    assert not grammars.load_vocabulary(pb.Vocabulary(tokenizer_file=str(folder / "tokenizer.json"), end_token=2))
    assert not grammars.compile(pb.Grammar(id=1, lark=text))
    rng = random.Random(0)
    answers = set()
    for _ in range(count):
        state = grammars.start(pb.Rules(grammar=pb.CompiledGrammar(id=1), end_tokens=[OWN_END]))
        tokens = []
        while tokens[-1:] != [OWN_END]:
            state.matcher.consume_tokens(tokens[-1:])
            [mask] = token_bitmasks([state], len(NAMES))
            assert not state.matcher.get_error()
            tokens.append(rng.choice(np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()))
        pieces = map(Tokenizer.load(folder).token_bytes, tokens[:-1])
        answers.add(b"".join(pieces).decode())
    return answers


def test_random_walks_match_with_a_sentencepiece_vocabulary_and_end_with_the_rows_own_token(folder):
    """Such a tokenizer puts a space before a text, which must not get into the text that a grammar forces."""
    pattern = r"ab(1|é| a){3}ab ab"
    texts = random_answers(folder, f"start: /{pattern}/", 30)
    assert len(texts) > 5
    assert all(re.fullmatch(pattern, text) for text in texts), texts


@pytest.mark.parametrize("text", ["a</s>b", "_end_", "e\u0301", "a\n\u0301<s>", "\t\u0307"])
def test_text_that_the_tokenizer_would_change_can_be_asked_for_in_every_way(folder, text):
    def answers(constraint, tools=None):
        return random_answers(folder, lark.grammar(constraint, tools, "", Tokenizer.load(folder)), 2)

    def values(**schema):
        return [json.loads(answer) for answer in answers(Constraint("json", schema))]

    hidden = "".join(f"\\u{ord(character):04x}" for character in text)
    assert answers(Constraint("choice", [text])) == answers(Constraint("regex", hidden)) == {text}
    assert {*values(type="string", pattern=f"^{hidden}$"), *values(const=text), *values(enum=[text])} == {text}
    closed = {"type": "object", "additionalProperties": False}
    for value in values(properties={text: {"const": 1}}, required=[text], **closed):
        assert value == {text: 1}
    for value in values(patternProperties={f"^{hidden}$": {"const": 1}}, minProperties=1, maxProperties=1, **closed):
        assert value == {text: 1}


def test_a_tool_may_have_the_name_of_a_special_token(folder):
    text = lark.grammar(None, Tools([{"name": "_end_"}], "required", parallel=False), "", Tokenizer.load(folder))
    assert {json.loads(answer)["name"] for answer in random_answers(folder, text, 2)} == {"_end_"}
