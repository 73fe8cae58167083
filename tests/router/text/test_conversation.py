"""What becomes of each kind of message, with templates small enough to read here."""

import json

import pytest

from lorafleet.client import requests as client_requests
from lorafleet.client.errors import InvalidRequestError
from lorafleet_router.errors import RequestError
from lorafleet_router.text.conversation import ConversationError
from tests.support.chats import prompt_of

ANY_ROLE = "{% for m in messages %}[{{ m.role }}] {{ m.content }};{% endfor %}{{ '>' if add_generation_prompt }}"
TWO_ROLES = "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }};{% endfor %}"
AS_JSON = "{{ messages | tojson }}"
USER = {"role": "user", "content": "Hi"}
CALL = {"name": "now", "arguments": '{"zone":"UTC"}'}


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


@pytest.mark.parametrize(
    ("template", "role"),
    [
        (ANY_ROLE, "system"),
        ("{# 'developer' #}Obey the developer." + ANY_ROLE, "system"),
        ("{{ raise_exception('no') if messages[0].role == 'developer' }}" + ANY_ROLE, "system"),
        ("{{ '!' if messages[0].role == 'developer' }}" + ANY_ROLE, "developer"),
    ],
)
def test_developer_is_system_unless_the_template_knows_it(template, role):
    assert f"[{role}] Be brief;" in prompt_of(template, [message("developer", "Be brief"), USER])


@pytest.mark.parametrize("role", ["system", "developer", "tool", "User", "usre"])
def test_a_message_that_the_template_leaves_out_is_refused_even_if_another_says_the_same(role):
    for text in ("Be brief", "Hi", "i", ";"):
        for messages in ([USER, message(role, text)], [USER, message(role, text), USER]):
            with pytest.raises(ConversationError, match=r"leave out messages\[1\]"):
                prompt_of(TWO_ROLES, messages)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ messages[1].content }}", "Yes"),
        ("{% for m in messages[-1:] %}{{ m.content }}{% endfor %}", "Bye"),
        ("{% for m in messages %}{{ m.content[:2] | upper }}{% endfor %}", "HIYEBY"),
        ("{% for m in messages %}{{ {'Hi': 1, 'Yes': 2, 'Bye': 3}[m.content] + 1 }}{% endfor %}", "234"),
    ],
)
def test_a_template_may_pick_its_turns_or_rewrite_their_texts(template, expected):
    assert prompt_of(template, [USER, message("assistant", "Yes"), message("user", "Bye")]) == expected


def test_a_turn_that_is_read_in_no_known_form_is_refused():
    with pytest.raises(ConversationError, match=r"leave out messages\[0\]"):
        prompt_of("{% for m in messages %}[{{ m.value }}]{% endfor %}", [USER])


@pytest.mark.parametrize(
    ("template", "field"),
    [
        ("{% if", "model"),
        ("{{ absent.name }}" + ANY_ROLE, "model"),
        ("{{ raise_exception('no') if messages | length > 1 }}" + ANY_ROLE, "messages"),
        ("{{ tools | length }}" + ANY_ROLE, "messages"),
    ],
)
def test_a_failure_is_blamed_on_the_model_only_if_a_greeting_fails_too(template, field):
    with pytest.raises(ConversationError, match="the chat template failed") as failure:
        prompt_of(template, [USER, USER])
    assert failure.value.field == field


def test_an_empty_message_loses_nothing_by_being_left_out():
    assert prompt_of(TWO_ROLES, [message("system", ""), USER]) == "Hi;"


def test_reasoning_and_refusals_reach_the_template_as_in_transformers(tiny):
    for fields in ({"reasoning": "Hm"}, {"thinking": "A", "reasoning_content": ""}, {"refusal": "No"}):
        messages = [USER, message("assistant", "", **fields)]
        expected = tiny.tokenizer.apply_chat_template(messages, chat_template=AS_JSON, tokenize=False)
        assert json.loads(prompt_of(AS_JSON, messages)) == json.loads(expected)


def test_a_refusal_is_the_assistants_text_where_the_template_has_no_place_for_it():
    part = [{"type": "refusal", "refusal": "No"}]
    for said in (message("assistant", None, refusal="No"), message("assistant", part)):
        assert prompt_of(TWO_ROLES, [USER, said]) == "Hi;No;"
    loop = "{% for m in messages %}{% for p in m.content %}{{ p.text }}BODY;{% endfor %}{% endfor %}"
    assert prompt_of(loop.replace("BODY", ""), [USER, message("assistant", part)]) == "Hi;No;"
    assert prompt_of(loop.replace("BODY", "!{{ p.refusal }}"), [USER, message("assistant", part)]) == "Hi!;!No;"
    with pytest.raises(RequestError, match="needs the field refusal"):
        prompt_of(TWO_ROLES, [message("assistant", [{"type": "refusal", "text": "No"}])])


def test_the_older_form_of_a_call_reaches_the_template_in_the_form_that_it_reads():
    messages = [USER, message("assistant", None, function_call=CALL), message("function", "12:00", name="now")]
    newer = (
        "{% for m in messages if m.role in ('user', 'assistant', 'tool') %}{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %};{% endfor %}"
    )
    older = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ m.function_call.name if m.function_call }}{% endfor %}"
    )
    assert prompt_of(newer, messages) == 'Hi;{"name": "now", "arguments": {"zone": "UTC"}};12:00;'
    assert prompt_of(older, messages) == "[user]Hi[assistant]now[function]12:00"


@pytest.mark.parametrize("arguments", ["{", "[1]", '{"a":' * 100_000])
def test_arguments_that_are_no_json_object_stay_text(arguments):
    said = message("assistant", None, tool_calls=[{"function": CALL | {"arguments": arguments}}])
    assert json.loads(prompt_of(AS_JSON, [said]))[0]["tool_calls"][0]["function"]["arguments"] == arguments


def test_a_final_message_is_continued_without_a_new_turn():
    messages = [USER, message("assistant", "Well, ")]
    for fields in ({"continue_final_message": True}, {"chat_template_kwargs": {"continue_final_message": True}}):
        assert prompt_of(ANY_ROLE, messages, **fields) == "[user] Hi;[assistant] Well, "
    with pytest.raises(ConversationError, match="set only one"):
        prompt_of(ANY_ROLE, messages, continue_final_message=True, add_generation_prompt=True)
    with pytest.raises(ConversationError, match="cannot be continued"):
        prompt_of("{{ messages[0].content }}", messages, continue_final_message=True)


def test_documents_need_a_template_that_reads_them():
    documents = [{"title": "Moon", "text": "It is far."}]
    assert prompt_of("{{ documents[0].text }}" + TWO_ROLES, [USER], documents=documents) == "It is far.Hi;"
    with pytest.raises(ConversationError, match="no place for documents"):
        prompt_of(TWO_ROLES, [USER], documents=documents)


def test_tools_that_a_template_never_shows_are_warned_of_once_for_each_model(caplog):
    for template in ("{{ tools }}" + TWO_ROLES, TWO_ROLES, TWO_ROLES):
        prompt_of(template, [USER], model="no-tools", tools=[{"function": {"name": "now"}}])
        assert caplog.text.count("'no-tools' does not show them") == (template == TWO_ROLES)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"audio": {"id": "a"}}, "audio"),
        ({"images": ["aGk="]}, "images"),
        ({"content": [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {}}]}, "'image_url'"),
        ({"content": [{"type": "input_audio", "input_audio": {}}]}, "'input_audio'"),
    ],
)
def test_what_is_not_text_is_refused_by_name(fields, name):
    with pytest.raises(RequestError, match=f"{name}.* takes only text"):
        prompt_of(ANY_ROLE, [USER | fields])
    with pytest.raises(InvalidRequestError, match=f"{name}.* takes only text"):
        client_requests.chat([USER | fields], {})
