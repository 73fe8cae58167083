"""Scripted tokens through the real path from a sequence's outputs to its text."""

import asyncio
from functools import cache

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders

from lorafleet_router.engine.output_processor import OutputProcessor
from lorafleet_router.executor.step_loop import OutputQueue
from lorafleet_router.request import Chat, Request
from lorafleet_router.sampling_params import Constraint, SamplingParams
from lorafleet_router.scheduler.sequence import SequenceOutput
from lorafleet_router.text.tokenizer import Tokenizer
from tests.support.simulation import make_sequence

WORDS = [" the", " end", "ing", "a", "b", "c", "ab", "bcd", " ", "é", "中"]
SPECIAL = 256 + len(WORDS)
KINDS = ["byte level", "byte fallback"]


@cache
def tokenizer(kind):
    """Token n below 256 is the byte n; then come WORDS, and one special token."""
    if kind == "byte level":
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        letters = bytes_to_unicode()
        names = [letters[n] for n in range(256)] + ["".join(letters[n] for n in word.encode()) for word in WORDS]
        names = [name if name not in names[:i] else f"<unused{i}>" for i, name in enumerate(names)]
        decoder = decoders.ByteLevel()
    else:
        names = [f"<0x{n:02X}>" for n in range(256)] + [word.replace(" ", "▁") for word in WORDS]
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        decoder = decoders.Sequence(steps)
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE({name: i for i, name in enumerate(names)}, [], byte_fallback=True)
    )
    inner.decoder = decoder
    inner.add_special_tokens(["<s>"])
    inner.add_tokens(["<think> ü"])
    return inner, Tokenizer(inner)


def words(*texts):
    return [256 + WORDS.index(text) for text in texts]


def run(kind, ids, stop=(), at_once=1, prompt=Chat([]), finish="length", **options):  # noqa: B008
    """The events, when the tokens arrive `at_once` at a time."""

    async def play():
        queue = OutputQueue(every_token=True)
        sequence = make_sequence(prompt=[], max_length=0)
        request = Request(model=None, prompts=(prompt,), params=SamplingParams(stop=tuple(stop), **options))
        events = OutputProcessor(
            request=request, groups=[[sequence]], queue=queue, tokenizer=tokenizer(kind)[1], end_choice=int
        ).events()
        outputs = [SequenceOutput(sequence=0, token=token, logprob=0, top=None, finish=None) for token in ids]
        outputs[-1].finish = finish
        seen = []
        while not (seen and seen[-1].finish):
            queue.outputs = outputs[:at_once]
            del outputs[:at_once]
            queue.filled.set()
            seen.extend(await anext(events))
        return seen

    return asyncio.run(play())


def texts(events):
    return [event.text for event in events]


@pytest.mark.parametrize(
    ("tokens", "stop", "pieces", "finish"),
    [
        (words("a", " end", "ing"), ["a e"], ["", ""], "stop"),  # ends inside a token
        (words("c", " the", " end", "ing", "a"), ["he endi"], ["c", " t", "", ""], "stop"),  # spans three
        (words("c", "a", "bcd"), ["bc", "abcd"], ["c", "", ""], "stop"),  # overlaps another; the earliest wins
        (words("c", "a", "b"), ["abc"], ["c", "", "ab"], "length"),  # only begun at the length limit
        (words("a", "a", "b", "b"), ["abc"], ["", "a", "", "abb"], "length"),  # comes to nothing
        ([*words("a"), 10, *words("b")], ["\n"], ["a", ""], "stop"),  # completed by a byte token
    ],
)
def test_output_ends_just_before_the_earliest_stop_string(tokens, stop, pieces, finish):
    events = run("byte fallback", tokens, stop)
    assert (texts(events), events[-1].finish) == (pieces, finish)
    [whole] = run("byte fallback", tokens, stop, at_once=99)
    assert (whole.text, whole.finish, len(whole.tokens)) == ("".join(pieces), finish, len(pieces))


def test_a_continued_message_keeps_the_space_that_a_new_turn_loses():
    assert texts(run("byte fallback", words(" the"))) == ["the"]
    assert texts(run("byte fallback", words(" the"), prompt=Chat([], {"continue_final_message": True}))) == [" the"]


@pytest.mark.parametrize("kind", KINDS)
def test_split_characters_wait_and_invalid_bytes_do_not(kind):
    events = run(kind, [*"🙂".encode(), *words("ing"), *"中文".encode(), *words("ing"), *"文".encode()[:2]])
    assert "".join(texts(events[:-1])) == "🙂ing中文ing"
    assert set(events[-1].text) == {"\ufffd"}
    assert texts(run(kind, [0xFF] * 5)) == ["\ufffd"] * 5


def test_a_completion_keeps_the_space_that_joins_it_to_its_prompt():
    assert "".join(texts(run("byte fallback", words(" the", " end"), prompt="a"))) == " the end"
    assert "".join(texts(run("byte fallback", words(" the", " end")))) == "the end"


def test_a_chat_keeps_the_first_space_that_its_constraint_asks_for():
    events = run("byte fallback", words(" the", " end"), constraint=Constraint("choice", [" the end"]))
    assert "".join(texts(events)) == " the end"


def test_a_long_answer_that_arrives_at_once_is_collected_whole():
    ids = words("ab", "ing", " the") * 1000
    queue = OutputQueue(every_token=False)
    queue.outputs = [SequenceOutput(sequence=0, token=token, logprob=0, top=None, finish=None) for token in ids]
    queue.outputs[-1].finish = "length"
    queue.filled.set()
    groups = [[make_sequence(prompt=[], max_length=0)]]
    request = Request(model=None, prompts=("a",))
    generation = OutputProcessor(
        request=request, groups=groups, queue=queue, tokenizer=tokenizer("byte level")[1], end_choice=int
    )
    [answer] = asyncio.run(generation.collect())
    assert (answer.text, [token.id for token in answer.tokens], answer.finish) == ("abing the" * 1000, ids, "length")


def test_an_end_token_is_counted_but_not_shown():
    [event] = run("byte level", words("ab", "ing"), at_once=2, finish="stop")
    assert (event.text, len(event.tokens)) == ("ab", 2)


pieces = st.one_of(
    st.integers(256, SPECIAL + 2).map(lambda n: [n]),  # the last is past the tokenizer's vocabulary
    st.sampled_from(" \n🙂中é").map(lambda character: list(character.encode())),
    st.sampled_from([0x80, 0xC3, 0xE4, 0xED, 0xA0, 0xF0, 0x9F, 0xFF]).map(lambda n: [n]),
)
scripts = st.lists(pieces, min_size=1, max_size=12).map(lambda lists: [n for some in lists for n in some])


@given(st.sampled_from(KINDS), scripts, st.integers(1, 4))
def test_the_chunks_join_to_one_decode_of_all_ids(kind, ids, at_once):
    assert "".join(texts(run(kind, ids, at_once=at_once))) == tokenizer(kind)[0].decode(ids)


@given(st.sampled_from(KINDS), scripts, st.lists(st.text("abc \n中", min_size=1, max_size=2), min_size=1, max_size=3))
def test_the_text_is_the_decode_of_the_counted_tokens_cut_at_the_first_stop(kind, ids, stops):
    events = run(kind, ids, stops)
    decoded = tokenizer(kind)[0].decode(ids[: len(events)])
    cut = min((decoded.find(stop) for stop in stops if stop in decoded), default=None)
    assert "".join(texts(events)) == decoded[:cut] == "".join(texts(run(kind, ids, stops, at_once=3)))
    assert events[-1].finish == ("length" if cut is None else "stop")


@given(st.sampled_from(KINDS), scripts)
def test_without_skipping_the_chunks_join_to_a_decode_that_keeps_special_tokens(kind, ids):
    events = run(kind, ids, skip_special_tokens=False)
    assert "".join(texts(events)) == tokenizer(kind)[0].decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize("kind", KINDS)
def test_a_byte_that_is_held_back_counts_before_the_special_token_that_follows_it(kind):
    events = run(kind, [*words("ab"), 10, SPECIAL, *words("ing")], ["\n<s>"])
    assert ("".join(texts(events)), events[-1].stop) == ("ab", "\n<s>")
