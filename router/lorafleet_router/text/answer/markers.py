"""The markers that each family writes around its reasoning and its tool calls. The parser and the grammars share them.

Hermes, Qwen3  <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>
Llama 3        {"name": "f", "parameters": {"a": 1}}; ..., at the start of the answer or after <|python_tag|>
Mistral        [TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}, ...], and in newer models [TOOL_CALLS]f[ARGS]{"a": 1}
Qwen's tags    <tool_call><function=f><parameter=a>1</parameter></function></tool_call>, with a line for each part
GLM            <tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>
Gemma 4        <|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>
Harmony        <|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>

A marker may be a special token, an added token, or plain text of several tokens.
"""

from enum import Enum
from functools import lru_cache

# Harmony, which gpt-oss speaks, is a series of messages. Each has a header that names its channel.
START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"  # of a message, but not of the answer
CALL = "<|call|>"
RETURN = "<|return|>"
MESSAGE_ENDS = (END, CALL, RETURN)

# The marker that closes reasoning, by the one that opens it.
GEMMA_CHANNEL = "<|channel>"
CLOSERS = {
    "<think>": "</think>",  # Qwen, DeepSeek, GLM and most others
    "<thinking>": "</thinking>",
    "[THINK]": "[/THINK]",  # Mistral
    GEMMA_CHANNEL: "<channel|>",
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
}
LABELS = {GEMMA_CHANNEL: "thought"}  # a word that follows the opener, and is no part of the reasoning
OPENERS = tuple(CLOSERS)
REASONING_MARKERS = (*OPENERS, *CLOSERS.values())

TOOL_CALL = "<tool_call>"
TOOL_CALL_END = "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
MISTRAL_CALLS = "[TOOL_CALLS]"
MISTRAL_ID = "[CALL_ID]"
MISTRAL_ARGS = "[ARGS]"
FUNCTION = "<function="
FUNCTION_END = "</function>"
PARAMETER = "<parameter="
PARAMETER_END = "</parameter>"
ARG_KEY = "<arg_key>"
ARG_KEY_END = "</arg_key>"
ARG_VALUE = "<arg_value>"
ARG_VALUE_END = "</arg_value>"
GEMMA_CALL = "<|tool_call>"
GEMMA_CALL_END = "<tool_call|>"
GEMMA_QUOTE = '<|"|>'

# As special tokens, these are spelled out for the parser, which returns them as text if no call follows.
CALL_MARKERS = (
    *(TOOL_CALL, TOOL_CALL_END, PYTHON_TAG),
    *(MISTRAL_CALLS, MISTRAL_ID, MISTRAL_ARGS),
    *(ARG_KEY, ARG_KEY_END, ARG_VALUE, ARG_VALUE_END),
    *(GEMMA_CALL, GEMMA_CALL_END, GEMMA_QUOTE),
)
# As special tokens, these stay out of the text, and the parser is told where they were.
HIDDEN_MARKERS = (*REASONING_MARKERS, START, CHANNEL, CONSTRAIN, MESSAGE, *MESSAGE_ENDS)


class CallForm(Enum):
    """How a model writes calls. Each value is what a template of that form contains; the first form that fits wins."""

    HARMONY = (CHANNEL, MESSAGE)
    GEMMA = (GEMMA_CALL,)
    QWEN_TAGS = (TOOL_CALL, FUNCTION, PARAMETER)
    GLM = (TOOL_CALL, ARG_KEY)
    HERMES = (TOOL_CALL,)
    MISTRAL = (MISTRAL_CALLS, MISTRAL_ARGS)
    MISTRAL_LIST = (MISTRAL_CALLS,)
    LLAMA = ('"parameters"',)
    BARE_JSON = ()


# The tokens with which a form ends a turn. A checkpoint or an adapter often lists only some of them as its end tokens.
TURN_ENDS = {
    CallForm.HARMONY: (RETURN, CALL),
    CallForm.GEMMA: ("<turn|>", "<|tool_response>"),
    CallForm.QWEN_TAGS: ("<|im_end|>",),  # Qwen3.5's config.json has only <|endoftext|>
    CallForm.GLM: ("<|observation|>",),
}


@lru_cache(256)
def call_form(template: str) -> CallForm:
    return next(form for form in CallForm if all(marker in template for marker in form.value))
