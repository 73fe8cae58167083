"""Finds the message or the call that a chat template would leave out of the prompt without a word.

What a template shows can depend on the whole conversation: many show a system message only if it comes first. So the
conversation itself is rendered once more, with a numbered marker in place of each text and of each call's name.

Templates leave some things out by design, and those do not count: reasoning, the text beside a call, and all of an
assistant's calls if the template has no form for them.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from lorafleet_router.errors import quoted
from lorafleet_router.text.template_profile import Message, TemplateProfile

MARKER = "7193{:07}"  # digits, since templates trim, escape and capitalise text
ANY_MARKER = re.compile("7193[0-9]{7}")


class _Marked(NamedTuple):
    """A message with markers in place of what it says."""

    message: Message
    texts: list[str]
    calls: list[str]


def is_plainly_complete(messages: list[Message], source: str, prompt: str) -> bool:
    """Saves the second rendering for a first turn, whose texts are in the prompt and can have no other origin."""
    if len(messages) > 2 or any("tool_calls" in one or not isinstance(one["content"], str) for one in messages):
        return False
    texts = [message["content"].strip() for message in messages]
    if len(texts) == 2 and (texts[0] in texts[1] or texts[1] in texts[0]):
        return False
    return all(text in prompt and text not in source for text in texts)


def find_omission(
    messages: list[Message], profile: TemplateProfile, render: Callable[[list[Message]], str]
) -> str | None:
    """Says what is left out, if anything is. `render` gives the prompt of a conversation, or "" if that fails."""
    markers = map(MARKER.format, range(10**7))
    marked = [_mark(message, markers) for message in messages]
    prompt = render([one.message for one in marked])
    shown = set(ANY_MARKER.findall(prompt))

    missing = [index for index, one in enumerate(marked) if not shown.issuperset(one.texts)]
    if missing and not profile.shows_history:
        missing = [index for index in missing if messages[index]["role"] not in ("user", "assistant")]
    if missing and _makes_no_difference(messages, missing, marked, render):
        return (
            f"this model's chat template would leave out messages[{missing[0]}], which has the role "
            f"{quoted(messages[missing[0]]['role'])}; give it another role or place, or use another template"
        )

    with_missing_calls = [index for index, one in enumerate(marked) if not shown.issuperset(one.calls)]
    if with_missing_calls and any(shown.intersection(one.calls) for one in marked):
        return (
            f"this model's chat template would leave out a call of messages[{with_missing_calls[0]}]; "
            "give each call a message of its own, followed by its result"
        )
    return None


def _makes_no_difference(
    messages: list[Message], indices: list[int], marked: list[_Marked], render: Callable[[list[Message]], str]
) -> bool:
    """Whether the prompt is the same whatever these messages say. A template may also cut or rewrite a marker."""
    changed = list(messages)
    for index in indices:
        changed[index] = marked[index].message
    return render(changed) == render(messages)


def _mark(message: Message, markers: Iterator[str]) -> _Marked:
    texts: list[str] = []

    def mark(text: str) -> str:
        if not text or text.isspace():
            return text
        texts.append(next(markers))
        return texts[-1]

    content = message["content"]
    fields: dict[str, Any] = {}
    if isinstance(content, str):
        fields["content"] = mark(content)
    else:
        fields["content"] = [part | {part["type"]: mark(part[part["type"]])} for part in content]
    names = [next(markers) for _ in message.get("tool_calls", ()) if message["role"] == "assistant"]
    if names:
        texts.clear()  # the text beside a call need not show
        calls = zip(message["tool_calls"], names, strict=True)
        fields["tool_calls"] = [call | {"function": call["function"] | {"name": name}} for call, name in calls]
    return _Marked(message=message | fields, texts=texts, calls=names)
