"""OpenAI's own client against a real server."""

import json
import shlex

import grpc
import openai
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.models import EOS, OTHER_END, prompt
from tests.support.server import assert_matches_peft, together, wait_for

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Ça va? 🙂"}]
EXTRA = {"ignore_eos": True, "return_token_ids": True}


def template_ids(tiny, **options):
    return tiny.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False, **options)


def test_chat_gives_pefts_answer_to_the_prompt_that_transformers_builds(tiny, client):
    options = {"max_completion_tokens": 12, "temperature": 0, "logprobs": True, "top_logprobs": 3, "extra_body": EXTRA}
    answer = client.chat.completions.create(model="a", messages=MESSAGES, **options)
    [choice] = answer.choices
    ids = template_ids(tiny)
    assert answer.prompt_token_ids == ids  # with BOS once, though both tokenizer and template write it
    tiny.assert_matches("a", ids, choice.token_ids, [entry.logprob for entry in choice.logprobs.content])
    assert choice.message.content == tiny.tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    assert (choice.message.role, choice.finish_reason, answer.model) == ("assistant", "length", "a")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(ids), 12)
    best = tiny.logprobs("a", ids, choice.token_ids).topk(3).values.flatten().tolist()
    assert [top.logprob for e in choice.logprobs.content for top in e.top_logprobs] == pytest.approx(best, abs=1e-3)

    stream = client.chat.completions.create(
        model="a", messages=MESSAGES, stream=True, stream_options={"include_usage": True}, **options
    )
    *chunks, last = stream
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == choice.token_ids
    assert sum(len(chunk.choices[0].logprobs.token_logprobs) for chunk in chunks) == 12
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (chunks[0].choices[0].delta.role, last.choices, last.usage.completion_tokens) == ("assistant", [], 12)


def test_completions_take_text_or_ids_and_default_to_16_tokens(tiny, client):
    ids = tiny.tokenizer.encode("the lazy dog")
    choices = [
        client.completions.create(model="b", prompt=form, temperature=0, logprobs=2, extra_body=EXTRA).choices[0]
        for form in ("the lazy dog", ["the lazy dog"], ids, [ids])
    ]
    for choice in choices:
        assert choice.prompt_token_ids == ids
        assert len(choice.token_ids) == 16
        assert len(choice.logprobs.top_logprobs[0]) == 2
        tiny.assert_matches("b", ids, choice.token_ids, choice.logprobs.token_logprobs)


def test_concurrent_requests_share_steps_and_match_peft(tiny, server):
    requests = [([None, "a", "b", "c"][i % 4], prompt(70, seed=1) + prompt(i + 1, seed=i)) for i in range(12)]
    before = server.metrics()["steps_total"]
    answers = together(lambda request: server.complete(*request, 60), requests)
    assert server.metrics()["steps_total"] - before < 12 * 60 / 3
    for request, answer in zip(requests, answers, strict=True):
        assert_matches_peft(tiny, *request, answer)
    server.wait_until_idle()


def test_a_stop_string_ends_streamed_and_whole_answers_alike(server):
    text = server.complete("a", prompt(5), 100)["choices"][0]["text"]
    stop = next(text[i : i + 2] for i in range(20, len(text)) if text[i : i + 2].isalpha())
    whole = server.complete("a", prompt(5), 2000, stop=[stop, "never met"])["choices"][0]
    streamed = server.stream("a", prompt(5), 2000, stop=stop).read()
    assert whole["text"] == streamed.text == text[: text.index(stop)]
    assert (whole["finish_reason"], whole["token_ids"]) == ("stop", streamed.tokens)
    server.wait_until_idle()


def test_a_seed_repeats_a_sampled_answer_in_any_company(server):
    def sample(seed):
        return server.tokens("a", prompt(5), 30, temperature=1.5, top_p=0.95, top_k=100, min_p=0.001, seed=seed)

    same, again, other, *unseeded = together(sample, [-3, -3, 4, None, None])
    assert same == again == sample(-3) != other
    assert unseeded[0] != unseeded[1]


def test_the_end_token_stops_an_answer_unless_ignored(server):
    options = {"temperature": 50, "seed": 1}
    choice = server.complete(None, prompt(5), 2000, ignore_eos=False, **options)["choices"][0]
    tokens = server.tokens(None, prompt(5), len(choice["token_ids"]) + 5, **options)
    assert len(tokens) == len(choice["token_ids"]) + 5
    assert (choice["token_ids"], choice["finish_reason"]) == (tokens[: tokens.index(EOS) + 1], "stop")


def test_an_adapters_own_template_and_end_token_win(tiny, client):
    template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    folder = tiny.copy_adapter("a", "own/template")
    tiny.tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8-sig", newline="\r\n")
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token": "<end>"}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": OTHER_END}))
    options = {"temperature": 50, "seed": 1, "extra_body": {"return_token_ids": True}}
    answer = client.chat.completions.create(model="own/template", messages=MESSAGES, **options)
    assert answer.prompt_token_ids == template_ids(tiny, chat_template=template.replace("eos_token", "'<end>'"))
    tokens = answer.choices[0].token_ids
    assert (tokens.index(OTHER_END), answer.choices[0].finish_reason) == (len(tokens) - 1, "stop")


def test_the_prefix_cache_never_crosses_adapters_or_versions(tiny, server):
    ids = prompt(64, seed=21)
    fingerprints = [None]

    def check_cold_then_warm(name):
        for cached in (0, 48):
            answer = server.complete(name, ids)
            assert_matches_peft(tiny, name, ids, answer)
            assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
        fingerprints.append(answer["system_fingerprint"])

    def wait_for_the_new_version():
        wait_for(lambda: server.complete("changing", [5], 1)["system_fingerprint"] not in fingerprints, 5)

    tiny.add_adapter("changing", seed=1)
    for name in (None, "b", "changing"):
        check_cold_then_warm(name)
    tiny.add_adapter("changing", seed=2)
    wait_for_the_new_version()
    check_cold_then_warm("changing")
    tiny.add_adapter("changing", seed=2, lora_alpha=5)
    wait_for_the_new_version()
    check_cold_then_warm("changing")


@pytest.mark.parametrize("stream", [False, True])
def test_an_unknown_adapter_is_a_404_and_a_broken_one_a_400(tiny, client, stream):
    with pytest.raises(openai.NotFoundError, match="'nobody' does not exist") as caught:
        client.chat.completions.create(model="nobody", messages=MESSAGES, stream=stream)
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    tiny.copy_adapter("a", "misspelt", lambda t: {key.replace("k_proj", "k_prj"): value for key, value in t.items()})
    with pytest.raises(openai.BadRequestError, match=r"k_prj\.lora_A"):
        client.chat.completions.create(model="misspelt", messages=MESSAGES, stream=stream)


def test_models_lists_the_base_first_and_then_every_adapter(tiny, client):
    tiny.copy_adapter("a", "acme/café support")
    base, *adapters = client.models.list()
    assert (base.id, base.parent, base.max_model_len) == ("base", None, 2048)
    assert {"a", "b", "c", "acme/café support"} <= {adapter.id for adapter in adapters}
    assert client.models.retrieve("acme/café support").parent == "base"


def test_grpc_health_is_served(server):
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=10)
        assert any(reply.status == health_pb2.HealthCheckResponse.SERVING for reply in watch)


def test_start_up_ends_with_the_budget_and_a_request_that_works(server):
    wait_for(lambda: "curl" in server.log)
    assert all(word in server.log for word in ("Loading weights", "weights ", "scratch", "adapters", "KV cache"))
    _, url, *_, data = shlex.split(next(line for line in server.log.splitlines() if "curl" in line))
    status, answer = server.call(url.removeprefix(server.url), data.encode())
    assert (status, answer["model"]) == (200, "a")
