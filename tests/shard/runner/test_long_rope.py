"""Phi's LongRoPE past the original context, against Transformers' own `generate`."""

import pytest
import torch
from peft import PeftModel

from tests.support.models import TinyModel, prompt
from tests.support.stack import SLOW_BACKENDS, Stack

ORIGINAL = 37
ROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [2.0, 4.0, 7.0, 9.0]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    options = {"original_max_position_embeddings": ORIGINAL, "rope_scaling": ROPE, "pad_token_id": None}
    model = TinyModel(tmp_path_factory.mktemp("phi3"), "phi3", **options)
    model.add_adapter("a")
    return model


def assert_matches_generate(stack, requests):
    model = stack.model
    reference = PeftModel.from_pretrained(model._copy(vocab=None), model.adapters / "a")
    for answer, (_, tokens, new_tokens) in zip(stack.generate(requests), requests, strict=True):
        options = {"do_sample": False, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
        expected = reference.generate(input_ids=torch.tensor([tokens]), max_new_tokens=new_tokens, **options)
        assert answer.tokens == expected.sequences[0, len(tokens) :].tolist()
        logprobs = torch.cat(expected.logits).log_softmax(1).amax(1)
        torch.testing.assert_close(torch.tensor(answer.logprobs), logprobs, atol=1e-3, rtol=0)


@pytest.mark.parametrize("backend", SLOW_BACKENDS)
def test_short_crossing_and_long_sequences_share_a_batch(model, backend):
    lengths = (5, ORIGINAL - 1, ORIGINAL, ORIGINAL + 1)
    stack = Stack(model, backend)
    assert stack.decoder.config.max_model_len == 512
    assert_matches_generate(stack, [("a", prompt(length, seed=length), 4) for length in lengths])


def test_the_two_kinds_of_factors_never_share_cached_blocks(model):
    stack = Stack(model, "cpu")
    cached_tokens = []
    for length in (33, 60, 33, 60):
        assert_matches_generate(stack, [("a", prompt(length), 2)])
        cached_tokens.append(stack.scheduler.totals.cached_tokens)
    assert cached_tokens == [0, 0, 32, 32 + 48]
