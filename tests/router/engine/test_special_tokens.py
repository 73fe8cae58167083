"""Special tokens in an answer: in stop strings, around reasoning, and spelled out."""

from array import array
from functools import cache

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from lorafleet_router.engine.output_processor import OutputProcessor
from lorafleet_router.executor.step_loop import OutputQueue
from lorafleet_router.request import Chat, Event, Request, Tools
from lorafleet_router.sampling_params import SamplingParams
from lorafleet_router.scheduler.sequence import SequenceOutput
from lorafleet_router.text.answer.reasoning import reasoning_of
from lorafleet_router.text.tokenizer import AddedToken, Tokenizer
from tests.support.models import VOCAB, byte_level_tokenizer
from tests.support.simulation import make_sequence

TOOLS = Tools([{"name": "f"}])
CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
ADDED = ["<|im_start|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]


@cache
def tokenizer(special=True):
    """The tiny model's, with the tokens of an adapter."""
    base = Tokenizer(tokenizers.Tokenizer.from_str(byte_level_tokenizer().backend_tokenizer.to_str()))
    flags = {"lstrip": False, "rstrip": False, "single_word": False, "normalized": False}
    added = [AddedToken(id=VOCAB + i, content=name, special=special, **flags) for i, name in enumerate(ADDED)]
    return base.with_tokens(tuple(added))


def answer(pieces, prompt="", chat=None, tools=None, special=True, finish="length", **options):
    """The event for an answer of these texts, each tokenised by itself."""

    def encode(text):
        return tokenizer(special).encode(text, add_special_tokens=False, limit=10_000)

    sequence = make_sequence(prompt=[], max_length=0)
    sequence.tokens = array("i", encode(prompt))
    chat = chat or Chat([{"role": "user", "content": "Hello"}])
    request = Request(model=None, prompts=(chat,), params=SamplingParams(**options), tools=tools)
    [choice] = OutputProcessor(
        request=request,
        groups=[[sequence]],
        queue=OutputQueue(True),
        tokenizer=tokenizer(special),
        end_choice=int,
        reasoning=reasoning_of(request, sequence.tokens, "none", "", tokenizer(special)),
    ).choices
    ids = [token for piece in pieces for token in encode(piece)]
    event = Event()
    for count, token in enumerate(ids, 1):
        choice.add(SequenceOutput(0, token, 0, None, finish if count == len(ids) else None), event)
        if event.finish:
            break
    return event


@pytest.mark.parametrize(
    ("pieces", "stop", "before", "found"),
    [
        (["a<|im_start|>b"], ["<|im_start|>"], "a", "<|im_start|>"),  # an adapter's token
        (["a<s>b<end>c"], ["<end>"], "ab", "<end>"),  # the base's
        (["a<|im_", "start|>b"], ["<|im_start|>"], "a", "<|im_start|>"),  # spelled with other tokens
        (["a\n<|im_start|>us\n<|im_start|>user!"], ["\n<|im_start|>user"], "a\nus", "\n<|im_start|>user"),
        (["a<end><|im_start|>b"], ["<end><|im_start|>"], "a", "<end><|im_start|>"),
        (["xa<end>bc"], ["ab", "<end>bcd"], "x", "ab"),  # an ordinary one does not see the token
        (["a<end>b"], ["<end>bc", "end", ">"], "ab", None),  # nor a part of its name
        (["a<|im_start|>"], ["<|im_start|>user"], "a", None),
    ],
)
@pytest.mark.parametrize("keep", [False, True])
def test_a_stop_string_may_name_special_tokens(pieces, stop, before, found, keep):
    event = answer(pieces, stop=tuple(stop), include_stop_str_in_output=keep)
    assert event.text == (before + found if keep and found else before)
    assert (event.stop, event.finish) == (found, "stop" if found else "length")


def test_a_special_token_stops_nothing_before_min_tokens():
    event = answer(["a<end>b<end>c"], stop=("<end>",), min_tokens=3)
    assert (event.text, len(event.tokens), event.finish) == ("ab", 4, "stop")


texts = st.lists(st.sampled_from(["a", "b", "é", "<end>", "<|im_start|>"]), min_size=1, max_size=10)


@given(texts, texts.map(lambda pieces: "".join(pieces[:2])), st.booleans())
def test_stopping_is_as_if_the_tokens_that_a_stop_string_names_were_text(pieces, stop, keep):
    hidden = [name for name in ("<end>", "<|im_start|>") if name not in stop]
    before, found, _ = "".join(piece for piece in pieces if piece not in hidden).partition(stop)
    expected = before.replace("<end>", "").replace("<|im_start|>", "") + (found if keep else "")
    assert answer(pieces, stop=(stop,), include_stop_str_in_output=keep).text == expected


def test_special_tokens_can_be_spelled_out_but_the_end_token_only_as_a_stop_string_is():
    options = {"skip_special_tokens": False, "finish": "stop"}
    assert answer(["<think>a<end>b</s>"], **options).text == "<think>a<end>b"
    assert answer(["<think>a<end>b</s>"], **options, stop=("<end>",)).text == "<think>a"
    assert answer(["a</s>"], **options, include_stop_str_in_output=True).text == "a</s>"


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("options", [{}, {"skip_special_tokens": False}, {"stop": ("not.No!", "</tool_call> but x")}])
@pytest.mark.parametrize(("prompt", "opening"), [("<end>", "<think>"), ("<end>[assistant] <think>\n", "")])
def test_a_call_inside_reasoning_is_text_however_it_was_opened(special, options, prompt, opening):
    reasoning = f"{opening}I could send {CALL} but will not.</think>"
    shown = reasoning
    if special and options.get("skip_special_tokens", True):
        shown = reasoning.replace("<think>", "").replace("</think>", "")
    event = answer([reasoning, "No."], prompt, tools=TOOLS, special=special, **options)
    assert (event.text, event.calls) == (f"{shown}No.", ())
    event = answer([reasoning, CALL], prompt, tools=TOOLS, special=special, **options)
    assert (event.text, [call.name for call in event.calls]) == (shown, ["f"])


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    ("prompt", "last_message", "continues", "is_open"),
    [
        ("[user] Hi</s>[assistant] <think>\n\n</think>\n\n", "Hi", False, False),
        ("[user] Hi</s>[assistant] <think>\nOkay, ", "Hi", False, True),
        ("[user] Use <think></s>[assistant] ", "Use <think>", False, False),
        ("[user] Use <think> [assistant] ", "Use <think>", False, False),
        ("[user] Use <think></s>[assistant] <think>", "Use <think>", False, True),
        ("</s>[assistant] <think>" + "Hm. " * 99, "<think>" + "Hm. " * 99, True, True),
        ("</s>[assistant] <think>Hm.</think>So", "<think>Hm.</think>So", True, False),
    ],
)
def test_only_the_template_or_a_continued_message_opens_reasoning(special, prompt, last_message, continues, is_open):
    role = "assistant" if continues else "user"
    chat = Chat([{"role": role, "content": last_message}], {"continue_final_message": continues})
    assert bool(answer([CALL], prompt, chat, TOOLS, special).calls) != is_open


def test_a_required_call_counts_although_the_prompt_opened_reasoning():
    assert answer([CALL], "<think>\n", tools=TOOLS._replace(choice="required")).calls
