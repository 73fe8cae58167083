"""Generated conversations through real chat templates: each prompt is Transformers', or is refused for a reason.

The templates are read from the installed TRL. What each one reads is written down here from its source, so the test
does not depend on the router's own way of finding that out.
"""

import json
import random
from collections import Counter
from itertools import count
from typing import NamedTuple

import pytest

from lorafleet_router.text.conversation import ConversationError
from tests.support.chats import prompt_of
from tests.support.server import ROOT

FOLDER = ROOT / ".venv/writers/trl/chat_templates"
CONVERSATIONS = 60  # for each template
EVERY_ROLE = ("system", "developer", "user", "assistant", "tool", "critic")
NOT_TOOL = ("system", "developer", "user", "assistant", "critic")


class Reads(NamedTuple):
    """What a template reads, beyond texts, the role `system` and arguments as objects."""

    parts: tuple[str, ...] = ()  # the roles for which it reads every part of a list
    only_parts: tuple[str, ...] = ()  # the roles for which it reads no bare text
    developer: bool = False
    text_arguments: bool = False


TEXT_ONLY = (
    "cohere cohere2 deepseek_r1_distill gemma lfm2 llama3 llama3_1 llama3_2 mistral mistral_v3 olmo3_instruct "
    "olmo3_think phi3 phi4 phi4_mini qwen2_5 qwen3 qwen3_coder qwen3_instruct_2507 smollm2"
)
TEMPLATES = dict.fromkeys(TEXT_ONLY.split(), Reads()) | {
    "deepseekv3": Reads(text_arguments=True),
    "gemma3": Reads(parts=("user", "assistant", "critic")),
    "gemma4": Reads(parts=EVERY_ROLE, developer=True),
    "glm4moe": Reads(parts=NOT_TOOL),
    "gptoss": Reads(developer=True),
    "idefics3": Reads(parts=EVERY_ROLE, only_parts=EVERY_ROLE),
    "llava_next": Reads(parts=("user", "critic"), only_parts=NOT_TOOL),
    "qwen2_5_vl": Reads(parts=EVERY_ROLE),
    "qwen3_5_think": Reads(parts=EVERY_ROLE),
    "qwen3_vl": Reads(parts=EVERY_ROLE),
}


class Generator:
    """Makes one request's body. Every text has a word of its own, by which it is found in a prompt."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = count(100)
        self.required = []  # the words that a faithful prompt has
        self.called = []  # the names of the calls

    def chance(self, probability):
        return self.random.random() < probability

    def text(self, required=True):
        word = f"word{next(self.numbers)}"
        if required:
            self.required.append(word)
        return self.random.choice(["{}", " {} ", "{}\n\nÇa va? 中", '{} "a" <b> {{{{ 1 }}}}']).format(word)

    def content(self, required=True):
        if self.chance(0.7):
            return self.text(required)
        return [{"type": "text", "text": self.text(required)} for _ in range(self.random.randint(1, 3))]

    def message(self, role):
        return {"role": role, "content": self.content()}

    def reasoning(self):
        field = self.random.choice(["reasoning_content", "reasoning", "thinking"])
        return {field: self.text(required=False)} if self.chance(0.4) else {}

    def tool_round(self):
        calls = []
        for _ in range(self.random.choice([1, 1, 2])):
            self.called.append(f"called{next(self.numbers)}")
            function = {"name": self.called[-1], "arguments": '{"city":"Zürich", "days": 2}'}
            calls.append({"id": f"call_0{next(self.numbers)}", "type": "function", "function": function})
        content = self.content(required=False) if self.chance(0.3) else None
        said = {"role": "assistant", "content": content, "tool_calls": calls} | self.reasoning()
        return [said, *(self.message("tool") | {"tool_call_id": call["id"]} for call in calls)]

    def tool(self):
        parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "Où?"}}}
        fields = [("name", "weather"), ("description", "Looks it up"), ("parameters", parameters)]
        if self.chance(0.5):
            fields.append(("strict", self.chance(0.5)))
        self.random.shuffle(fields)
        return {"type": "function", "function": dict(fields)}

    def body(self):
        uses_tools = self.chance(0.4)
        messages = [self.message(self.random.choice(["system", "developer"]))] if self.chance(0.5) else []
        for turns_left in reversed(range(self.random.randint(1, 3))):
            messages.append(self.message("user"))
            if uses_tools and self.chance(0.6):
                messages += self.tool_round()
            if turns_left:
                messages.append(self.message("assistant") | self.reasoning())
        if self.chance(0.15):
            stray = self.message(self.random.choice(["system", "developer", "critic"]))
            messages.insert(self.random.randint(1, len(messages)), stray)
        body = {"messages": messages, "chat_template_kwargs": {"enable_thinking": False} if self.chance(0.2) else {}}
        if uses_tools:
            body["tools"] = [self.tool()]
        if self.chance(0.25):
            messages.append(self.message("assistant") | self.reasoning())
            body |= {"continue_final_message": self.chance(0.8), "add_generation_prompt": False}
        return body


def as_meant(message, reads):
    """The message as one would hand it to Transformers, knowing the template."""
    role = "system" if message["role"] == "developer" and not reads.developer else message["role"]
    content = message["content"] or ""
    if isinstance(content, list) and role not in reads.parts:
        content = "\n".join(part["text"] for part in content)
    if isinstance(content, str) and role in reads.only_parts:
        content = [{"type": "text", "text": content}]
    meant = json.loads(json.dumps(message)) | {"role": role, "content": content}
    if not reads.text_arguments:
        for call in meant.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return meant


def expected_prompt(tokenizer, template, reads, generator, body):
    """Transformers' prompt, or None if it fails or loses something."""
    try:
        prompt = tokenizer.apply_chat_template(
            [as_meant(message, reads) for message in body["messages"]],
            tools=body.get("tools"),
            chat_template=template,
            add_generation_prompt=body.get("add_generation_prompt", True),
            continue_final_message=body.get("continue_final_message", False),
            tokenize=False,
            **body["chat_template_kwargs"],
        )
    except Exception:
        return None
    has_every_text = all(word in prompt for word in generator.required)
    has_all_calls_or_none = len({name in prompt for name in generator.called}) < 2
    return prompt if has_every_text and has_all_calls_or_none else None


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_prompt_is_that_of_transformers_and_is_refused_only_if_that_fails_or_loses_a_message(tiny, name):
    if not FOLDER.exists():
        pytest.skip("TRL is not installed; run make .venv/ready")
    template = (FOLDER / f"{name}.jinja").read_text("utf-8")
    answered = Counter()
    for number in range(CONVERSATIONS):
        generator = Generator(f"{name} {number}")
        body = generator.body()
        expected = expected_prompt(tiny.tokenizer, template, TEMPLATES[name], generator, body)
        try:
            prompt = prompt_of(template, **body)
        except ConversationError:
            prompt = None
        assert prompt == expected, body
        assert "{'type': 'text'" not in (prompt or ""), body  # a list of parts, as Python prints it
        answered[prompt is not None] += 1
    assert answered[True] >= CONVERSATIONS / 5
