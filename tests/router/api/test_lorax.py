"""LoRAX's own client, and its launcher's command line, against a real server."""

import asyncio
import json
import sys
from statistics import fmean

import lorax
import pytest
from lorax import errors

import lorafleet
from tests.support.models import EOS, TinyModel
from tests.support.server import Server, free_port

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
TEXT = "the lazy dog é"
SHORT = {"max_new_tokens": 12, "ignore_eos_token": True}


@pytest.fixture
def old(server):
    """LoRAX's own client."""
    return lorax.Client(server.url)


def test_the_same_greedy_request_gives_the_same_text_through_all_three_apis(tiny, server, client, old):
    with lorafleet.Client(f"127.0.0.1:{server.grpc_port}") as fleet:
        for name in (None, "a", "b"):
            completion = client.completions.create(model=name or "base", prompt=TEXT, max_tokens=40, temperature=0)
            texts = {
                completion.choices[0].text,
                fleet.generate(TEXT, adapter=name, max_tokens=40, temperature=0).text,
                old.generate(TEXT, adapter_id=name, max_new_tokens=40).generated_text,
            }
            assert len(texts) == 1
            assert len(texts.pop()) > 10


def test_details_match_peft_in_every_form_of_the_client(tiny, server, old):
    ids = tiny.tokenizer.encode(TEXT)
    answer = old.generate(TEXT, adapter_id="a", decoder_input_details=True, return_k_alternatives=2, **SHORT)
    details = answer.details
    tokens = answer.details.tokens
    tiny.assert_matches("a", ids, [token.id for token in tokens], [token.logprob for token in tokens])
    assert (details.finish_reason, details.seed) == ("length", None)
    assert (details.prompt_tokens, details.generated_tokens) == (len(ids), 12)
    assert [token.alternative_tokens[0].id for token in tokens] == [token.id for token in tokens]
    assert "".join(token.text for token in tokens if not token.special) == answer.generated_text
    expected = tiny.logprobs("a", ids[:1], ids[1:])[range(len(ids) - 1), ids[1:]].tolist()
    assert [token.logprob for token in details.prefill] == pytest.approx([None, *expected], abs=1e-3)

    async def run():
        own = lorax.AsyncClient(server.url)
        assert (await own.generate(TEXT, adapter_id="a", **SHORT)).generated_text == answer.generated_text
        return [event async for event in own.generate_stream(TEXT, adapter_id="a", **SHORT)]

    for events in (list(old.generate_stream(TEXT, adapter_id="a", **SHORT)), asyncio.run(run())):
        assert [(event.token.id, event.token.text) for event in events] == [(token.id, token.text) for token in tokens]
        assert [event.generated_text for event in events] == [None] * 11 + [answer.generated_text]
        assert events[-1].details.generated_tokens == 12


def test_stops_truncation_schemas_and_best_of_work_as_in_lorax(tiny, old):
    text = old.generate(TEXT, max_new_tokens=80, ignore_eos_token=True).generated_text
    stop = next(text[i : i + 2] for i in range(10, len(text)) if text[i : i + 2].isalpha())
    answer = old.generate(TEXT, stop_sequences=[stop], return_full_text=True, ignore_eos_token=True)
    assert answer.generated_text == TEXT + text[: text.index(stop) + 2]
    assert answer.details.finish_reason == "stop_sequence"
    assert old.generate(TEXT, truncate=3, **SHORT).details.prompt_tokens == 3
    assert old.generate(TEXT, temperature=1.0, **SHORT).details.seed is None

    answer = old.generate(TEXT, response_format={"type": "json_object", "schema": {"enum": [{"a": 1}]}})
    last = answer.details.tokens[-1]
    assert (json.loads(answer.generated_text), answer.details.finish_reason) == ({"a": 1}, "eos_token")
    assert last.id == EOS
    assert last.text == "</s>"
    assert last.special is True

    answer = old.generate(TEXT, best_of=3, typical_p=0.9, **SHORT)
    sequences = (answer.details, *answer.details.best_of_sequences)
    means = [fmean(token.logprob for token in one.tokens) for one in sequences]
    assert (len(means), means[0]) == (3, max(means))
    assert old.generate(TEXT, seed=answer.details.seed, typical_p=0.9, **SHORT).generated_text == answer.generated_text


def test_an_adapter_answers_alike_by_name_by_path_and_merged_alone(tiny, old):
    def text(**options):
        return old.generate(TEXT, **SHORT, **options).generated_text

    path = str(tiny.adapters / "a")
    alone = lorax.MergedAdapters(ids=[path], weights=[1], density=1)
    by_name = text(adapter_id="a")
    assert text(adapter_id=path, adapter_source="local") == by_name
    assert text(merged_adapters=alone) == by_name
    assert text() != by_name


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"max_new_tokens": 9999}, errors.ValidationError, "Input validation error: .* max_new_tokens is 9,999"),
        ({"watermark": True}, errors.ValidationError, "watermark is not supported"),
        ({"api_token": "x"}, errors.ValidationError, "api_token is not supported"),
        ({"adapter_source": "pbase"}, errors.ValidationError, "adapter_source"),
        ({"adapter_id": "nobody"}, errors.GenerationError, "'nobody' does not exist"),
        ({"adapter_id": "/etc", "adapter_source": "local"}, errors.GenerationError, "not exist.*inside an --adapter"),
    ],
)
def test_errors_become_the_clients_exceptions(old, options, kind, message):
    with pytest.raises(kind, match=message):
        old.generate(TEXT, **options)
    with pytest.raises(kind, match=message):
        next(old.generate_stream(TEXT, **options))


def test_the_routes_and_headers_that_the_client_does_not_use_are_loraxs_too(tiny, server):
    tiny.copy_adapter("a", "naïve one")
    fields = {"inputs": TEXT, "parameters": {"adapter_id": "naïve one", **SHORT}}
    response = server.send("/generate", fields).getresponse()
    result = json.load(response)
    headers = response.headers
    assert list(result) == ["generated_text"]
    assert server.call("/invocations", fields) == (200, [result])
    assert headers["x-adapter-id"] == "na%C3%AFve%20one"
    assert headers["x-model-id"] == "base"
    assert headers["x-generated-tokens"] == "12"
    parts = [int(headers[f"x-{name}-time"]) for name in ("validation", "queue", "inference")]
    assert min(parts) >= 0
    assert 0 <= int(headers["x-total-time"]) - sum(parts) <= 3
    assert int(headers["x-time-to-first-token"]) < parts[2]
    *_, last = server.call("/generate_stream", fields)[1].strip().split("\n\n")
    assert json.loads(last.removeprefix("data:"))["generated_text"] == result["generated_text"]

    status, refusal = server.call("/generate", {"inputs": ""})
    assert (status, refusal["error_type"]) == (422, "validation")
    assert [server.send(path).getresponse().read() for path in ("/", "/ping", "/startup")] == [b""] * 3
    info = server.call("/info")[1]
    assert (info["model_id"], info["model_dtype"], info["max_total_tokens"]) == ("base", "torch.float32", 2048)
    encoding = tiny.tokenizer(TEXT, return_offsets_mapping=True)
    expected = zip(encoding.input_ids, encoding.tokens(), encoding.offset_mapping, strict=True)
    tokens = [{"id": n, "text": text, "start": start, "stop": stop} for n, text, (start, stop) in expected]
    assert server.call("/tokenize", {"inputs": TEXT}) == (200, tokens)


@pytest.mark.slow
def test_a_lorax_command_line_starts_the_server_unchanged(tmp_path):
    model = TinyModel(tmp_path, max_position_embeddings=32768)
    adapter = str(model.add_adapter("a"))
    line = (
        f"--model-id {model.folder} --max-batch-prefill-tokens 27000 --max-batch-total-tokens 32000 "
        "--max-input-length 27000 --max-total-tokens 32000 --adapter-memory-fraction 0.2 --json-output"
    )
    port = free_port()
    variables = {"PORT": str(port), "HOSTNAME": "127.0.0.1", "ADAPTER_SOURCE": "local"}
    variables |= {"PRELOADED_ADAPTER_IDS": adapter, "LORAFLEET_MEMORY_LIMIT": "300MiB", "LORAFLEET_DEVICE": "cpu"}
    variables["ADAPTER_ID"] = str(model.add_adapter("b"))
    command = (sys.executable, "-m", "lorafleet.lorax_launcher", *line.split())
    with Server(None, command=command, port=port, env=variables) as server:
        info = server.call("/info")[1]
        assert info["max_input_length"] == 27000
        assert info["max_total_tokens"] == info["max_batch_total_tokens"] == 32000
        assert json.loads(server.log.splitlines()[-1])["level"] == "info"
        ids = model.tokenizer.encode(TEXT)
        for name, options in (("a", {"adapter_id": adapter, "adapter_source": "local"}), ("b", {})):
            tokens = lorax.Client(server.url).generate(TEXT, **options, **SHORT).details.tokens
            model.assert_matches(name, ids, [t.id for t in tokens], [t.logprob for t in tokens])
