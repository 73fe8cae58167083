"""Adapters that bring their own tokens, and adapters that change while they serve."""

import copy
import json
import os
import shutil
from array import array

import pytest
import tokenizers

from lorafleet.cli import adapters as adapters_command
from lorafleet_router.admission.sequences import last_occurrence
from lorafleet_router.errors import StartError
from tests.support.models import OTHER_END, VOCAB, prompt
from tests.support.server import Server, assert_matches_peft, wait_for

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def fingerprint(server, name):
    """The digest of the version that answers to this name."""
    return server.complete(name, [5], 1)["system_fingerprint"]


def test_an_adapters_added_tokens_work_in_its_prompts_answers_and_template(tiny, server):
    tokenizer = copy.deepcopy(tiny.tokenizer)
    tokenizer.add_tokens(["<call>", tokenizers.AddedToken("<arg>", lstrip=True)])
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    tokenizer.save_pretrained(tiny.add_adapter("tools", vocab=VOCAB + 3, modules_to_save=["embed_tokens", "lm_head"]))
    messages = [{"role": "user", "content": "the <call>  <arg> dog"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert {VOCAB, VOCAB + 1, VOCAB + 2} <= set(ids)
    assert_matches_peft(tiny, "tools", ids, server.complete("tools", ids))

    fields = {"model": "tools", "messages": messages, "return_token_ids": True}
    sampling = {"temperature": 50, "seed": 1, "ignore_eos": True, "max_tokens": 600}  # reaches the added tokens too
    _, answer = server.call("/v1/chat/completions", fields | sampling)
    assert answer["prompt_token_ids"] == ids
    choice = answer["choices"][0]
    assert {VOCAB, VOCAB + 1} & set(choice["token_ids"])
    assert choice["message"]["content"] == tokenizer.decode(choice["token_ids"], skip_special_tokens=True)

    assert server.refusal("a", [VOCAB])[0] == 400
    assert max(server.complete("a", "<call>")["choices"][0]["prompt_token_ids"]) < VOCAB


def test_added_tokens_may_repeat_or_rename_the_bases_but_not_leave_a_gap(tiny, server):
    def with_tokens(name, tokens):
        (tiny.copy_adapter("a", name) / "added_tokens.json").write_text(json.dumps(tokens))
        return name

    assert server.tokens(with_tokens("repeats", {"<end>": OTHER_END}), prompt(5)) == server.tokens("a", prompt(5))
    renamed = server.complete(with_tokens("renames", {"<tool>": OTHER_END}), "<tool>")
    assert renamed["choices"][0]["prompt_token_ids"][1:] == [OTHER_END]
    status, message = server.refusal(with_tokens("gap", {"<far>": VOCAB + 5}))
    assert status == 400
    assert "'<far>' cannot have id 325" in message


def test_a_tokenizer_with_a_larger_vocabulary_of_its_own_is_refused(tiny, server):
    fields = json.loads((tiny.folder / "tokenizer.json").read_text())
    fields["model"]["vocab"]["ZZ"] = VOCAB
    (tiny.add_adapter("language", vocab=VOCAB + 1) / "tokenizer.json").write_text(json.dumps(fields))
    status, message = server.refusal("language")
    assert status == 400
    assert "larger vocabulary" in message


def test_a_stale_base_name_only_warns(tiny, server):
    tiny.copy_adapter("a", "stale", base_model_name_or_path="gone/model-v0")
    assert server.tokens("stale", prompt(5)) == server.tokens("a", prompt(5))
    wait_for(lambda: "'stale' says that it was trained on 'gone/model-v0'" in server.log)


def test_activated_lora_applies_from_the_last_invocation_and_shares_the_bases_prefix(tiny, server):
    tiny.add_adapter("activated", alora_invocation_tokens=[3, 4])
    history = prompt(40, seed=15)
    server.complete(None, history + [9] * 30)
    for ids, cached in (([*history, 3, 4, *[9] * 30], 32), ([*history, 3, 4, *[9] * 30, 3, 4, 9], 32)):
        answer = server.complete("activated", ids)
        assert_matches_peft(tiny, "activated", ids, answer)
        assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
    assert_matches_peft(tiny, None, ids, server.complete(None, ids))  # which now shares blocks with the adapter
    absent = server.complete("activated", history)
    assert_matches_peft(tiny, None, history, absent)
    assert absent["system_fingerprint"] == answer["system_fingerprint"]


def test_an_invocation_is_matched_on_whole_tokens():
    """The bytes of the id 1 also occur across the ids 256 and 0."""
    assert [last_occurrence((1,), array("i", ids)) for ids in ([256, 0], [1, 256, 0], [0, 1, 1])] == [-1, 0, 2]


def test_a_broken_copy_leaves_the_old_version_and_a_good_one_replaces_it(tiny, server):
    weights = tiny.add_adapter("trained", seed=1) / "adapter_model.safetensors"
    old = fingerprint(server, "trained")
    expected = server.tokens("trained", prompt(5))
    weights.write_bytes(weights.read_bytes()[:2000])
    wait_for(lambda: fingerprint(server, "trained") == old and "stays at its last good version" in server.log, 10)
    assert server.tokens("trained", prompt(5)) == expected

    tiny.add_adapter("trained", seed=2)
    wait_for(lambda: fingerprint(server, "trained") != old, 5)
    new = fingerprint(server, "trained")
    assert_matches_peft(tiny, "trained", prompt(5), server.complete(f"trained@{new}", prompt(5)))
    assert server.tokens(f"trained@{old}", prompt(5)) == expected
    assert fingerprint(server, f"trained@{old}") == old
    status, message = server.refusal(f"trained@{fingerprint(server, 'a')}")
    assert status == 404
    assert new in message

    shutil.rmtree(weights.parent)
    wait_for(lambda: server.call("/v1/completions", {"model": "trained", "prompt": [5], "max_tokens": 1})[0] == 404, 10)
    assert server.refusal(f"trained@{old}")[0] == 404
    server.wait_until_idle()


def test_routes_that_validate_or_load_report_broken_files_while_the_last_good_version_answers(tiny, server):
    def state():
        return next(state for state in server.call("/v1/adapters")[1]["data"] if state["name"] == "released")

    weights = tiny.add_adapter("released", seed=1) / "adapter_model.safetensors"
    old = fingerprint(server, "released")
    whole = weights.read_bytes()
    wait_for(lambda: server.metrics()["adapters_outdated"] == 0)
    weights.write_bytes(whole[:2000])
    for path, fields in (
        ("/v1/models/released", None),
        ("/v1/adapters/load", {"name": "released"}),
        ("/v1/adapters/pin", {"name": "released"}),
        ("/v1/load_lora_adapter", {"lora_name": "live", "lora_path": "released"}),
    ):
        status, answer = server.call(path, fields)
        assert (status, answer["error"]["code"]) == (400, "invalid_adapter")
        assert weights.name in answer["error"]["message"]
        assert old in answer["error"]["message"]
    with pytest.raises(StartError, match="cannot be served"):
        adapters_command.run(server.url, None, "load", "released", None)
    assert fingerprint(server, "released") == old
    assert server.status(f"/v1/models/released@{old}") == 200
    assert server.metrics()["adapters_outdated"] == 1
    assert not state()["pinned"]
    assert weights.name in state()["last_error"]

    weights.write_bytes(whole)
    wait_for(lambda: server.metrics()["adapters_outdated"] == 0, 30)  # with no request for it
    assert state()["last_error"] is None
    assert server.status("/v1/models/released") == 200
    shutil.rmtree(weights.parent)
    assert server.status("/v1/models/released") == 404


def test_the_start_of_a_digest_names_a_version_unless_it_is_an_adapters_own_name(tiny, server):
    tiny.add_adapter("shortened", seed=7)
    digest = fingerprint(server, "shortened")
    for given in (digest[:12], digest[:12], digest[:13].upper(), digest.upper()):
        assert fingerprint(server, f"shortened@{given}") == digest
    assert server.status(f"/v1/models/shortened@{digest[:12]}") == 200
    _, state = server.call("/v1/adapters/load", {"name": f"shortened@{digest[:12]}"})
    assert (state["name"], state["digest"], state["requests"]) == ("shortened", digest, 5)

    status, message = server.refusal(f"shortened@{digest[:11]}")
    assert status == 404
    assert "needs 12 to 64 characters, and this has 11" in message
    status, message = server.refusal(f"shortened@{'0' * 12}")
    assert status == 404
    assert digest in message
    status, message = server.refusal(None, blend={f"shortened@{digest[:12]}": 1, "b": 1})
    assert status == 404
    assert "no name@digest" in message

    for name in (f"shortened@{digest[:14]}", f"shortened@{'0' * 12}", "shortened@abc", f"alone@{'f' * 40}"):
        tiny.copy_adapter("b", name)
        assert fingerprint(server, name) == fingerprint(server, "b")


def test_new_weights_are_seen_though_size_and_modification_time_stay(tiny, server):
    weights = tiny.add_adapter("same size", seed=1) / "adapter_model.safetensors"
    old = fingerprint(server, "same size")
    before = weights.stat()
    with weights.open("r+b") as file:
        file.write((tiny.add_adapter("donor", seed=2) / weights.name).read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    wait_for(lambda: fingerprint(server, "same size") != old, 5)
    loads = server.metrics()["adapter_loads_total"]
    assert fingerprint(server, "donor") == fingerprint(server, "same size")  # two names, one copy in memory
    assert server.metrics()["adapter_loads_total"] == loads


@pytest.mark.slow
def test_another_replica_serves_a_pinned_version_with_no_earlier_call(tiny, server):
    tiny.add_adapter("shared", use_dora=True)
    pinned = f"shared@{fingerprint(server, 'shared')}"
    with Server(tiny) as other:
        assert_matches_peft(tiny, "shared", prompt(5), other.complete(pinned, prompt(5)))
