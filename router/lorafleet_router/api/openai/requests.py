"""OpenAI's request bodies, with vLLM's and LoRAX's additions, and their translation to a `Request`.

/openapi.json publishes the name and the docstring of each class here, so those are written for users of the API.
"""

from array import array
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from lorafleet_router.api import chat_fields, fields
from lorafleet_router.api.http.bodies import json_object, validate
from lorafleet_router.api.sampling_fields import sampling_fields, sampling_params
from lorafleet_router.errors import RequestError
from lorafleet_router.request import Blend, Json, Prompt, Request, Tools
from lorafleet_router.sampling_params import ANY_OBJECT, Constraint

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions

# Fields of OpenAI, vLLM and LoRAX that would change the answer, each with the values that leave it as it is.
# Any other field that a body does not declare, such as `user` or `metadata`, is ignored.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "suffix": ("",),
    "length_penalty": (1,),
    "use_beam_search": (False,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "skip_special_tokens": (True,),
    "prompt_logprobs": (),
    "prompt_embeds": (),
    "cache_salt": (),
    "guided_grammar": (),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "reasoning_effort": (),
    "web_search_options": (),
    "chat_template": (),
    "adapter_id": ("",),
    "api_token": (),
    "tool_prompt": (),
    "guideline": (),
    # Only one of the two routes has these:
    "echo": (False,),
    "continue_final_message": (False,),
    "documents": ([],),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
}
TokenId = Annotated[str, msgspec.Meta(pattern="^[0-9]{1,10}$")]  # as a key of logit_bias, which JSON makes a string


class StreamOptions(msgspec.Struct):
    """`include_usage` ends a stream with a chunk of token counts. With `continuous_usage_stats` too, all have them."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class StructuredOutputs(msgspec.Struct):
    """Constrains the answer, as in vLLM: give one of `json` (a schema), `json_object`, `regex` and `choice`.

    `grammar` and `structural_tag` are not supported.
    """

    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: str | None = None


# Only LoRAX's routes have typical_p. The bodies below have the others in OpenAI's own form.
SamplingFields = sampling_fields(without={"typical_p", "logit_bias", "stop", "constraint", "logprobs", "echo"})


class Body(SamplingFields, kw_only=True):  # type: ignore[misc, valid-type, call-arg]
    """What a completion and a chat completion have in common."""

    model: str | None = None
    logit_bias: dict[TokenId, float] = msgspec.field(default_factory=dict)
    stop: str | list[str] = msgspec.field(default_factory=list)
    ignore_eos_token: bool = False  # LoRAX's name for ignore_eos
    add_special_tokens: bool | None = None
    response_format: fields.ResponseFormat | None = None
    structured_outputs: StructuredOutputs = msgspec.field(default_factory=StructuredOutputs)
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    return_token_ids: bool = False
    blend: dict[str, fields.Weight] | None = None
    merged_adapters: fields.MergedAdapters | None = None
    adapter_source: fields.AdapterSource | None = None

    def _request(
        self,
        base: str,
        prompts: tuple[Prompt, ...],
        wire_names: dict[str, str],
        tools: Tools | None = None,
        **route_options: Any,
    ) -> Request:
        """`base` is the base model's name. `route_options` are the sampling options in which the two routes differ."""
        constraint_field, constraint = self._constraint()
        params = sampling_params(
            self,
            SamplingFields,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
            ignore_eos=self.ignore_eos or self.ignore_eos_token,
            constraint=constraint,
            **route_options,
        )
        return Request(
            model=self._model(base),
            prompts=prompts,
            params=params,
            tools=tools,
            add_special_tokens=self.add_special_tokens,
            stream=self.stream,
            wire_names=wire_names | {"constraint": constraint_field},
        )

    def _model(self, base: str) -> str | Blend | None:
        """The adapter or the blend that the body names; None for the base."""
        is_base = self.model in (None, "", base)
        if self.blend is None and self.merged_adapters is None:
            return None if is_base else fields.adapter_name(self.model or "", self.adapter_source)
        if not is_base or (self.blend is not None and self.merged_adapters):
            raise RequestError(400, "give only one of an adapter in model, blend and merged_adapters", "model")
        if self.merged_adapters:
            return self.merged_adapters.blend(self.adapter_source)
        weight_by_name = self.blend or {}
        return Blend(names=tuple(weight_by_name), weights=tuple(weight_by_name.values()))

    def _constraint(self) -> tuple[str, Constraint | None]:
        """The name of the field that constrains the answer, and its constraint."""
        nested = self.structured_outputs
        for name in ("grammar", "structural_tag"):
            if getattr(nested, name) is not None:
                message = f"structured_outputs.{name} is not supported; give json, regex or choice"
                raise RequestError(400, message, "structured_outputs", "unsupported_parameter")
        candidates: list[tuple[str, Any, Any]] = [
            ("structured_outputs", "json", nested.json),
            ("structured_outputs", "regex", nested.regex),
            ("structured_outputs", "choice", nested.choice),
            ("guided_json", "json", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choice", self.guided_choice),
        ]
        found = []
        for field, kind, value in candidates:
            if kind == "json" and isinstance(value, str):
                value = json_object(value, field)
            if value is not None:
                found.append((field, Constraint(kind, value)))
        if nested.json_object:
            found.append(("structured_outputs", ANY_OBJECT))
        if self.response_format and (constraint := self.response_format.constraint()):
            found.append(("response_format", constraint))
        if len(found) > 1:
            raise RequestError(400, "give only one of a schema, a regex and a choice for the answer", found[0][0])
        return found[0] if found else ("response_format", None)


class CompletionBody(Body, kw_only=True):  # type: ignore[call-arg]
    """A prompt to continue: a text, a list of token ids, or a list of either. `model` names an adapter or the base."""

    prompt: str | list[str | int | list[int]]
    logprobs: int | None = None
    echo: bool = False

    def request(self, base: str) -> Request:
        return self._request(
            base,
            prompts=self._take_prompts(),
            wire_names={},
            max_tokens=DEFAULT_COMPLETION_TOKENS if self.max_tokens is None else self.max_tokens,
            logprobs=self.logprobs,
            echo=self.echo,
        )

    def _take_prompts(self) -> tuple[Prompt, ...]:
        """Moves the prompts out of the body, which stays in memory while the request waits for its adapter."""
        given: Any = self.prompt
        self.prompt = ""
        if isinstance(given, str):
            return (given,)
        item_types = set(map(type, given))
        if item_types <= {int}:  # one prompt of token ids
            given = [given]
        elif int in item_types:
            raise RequestError(400, "prompt mixes token ids with whole prompts", "prompt")
        try:
            return tuple(prompt if isinstance(prompt, str) else array("q", prompt) for prompt in given)
        except OverflowError:
            raise RequestError(400, "prompt has a token id of over 64 bits, outside the vocabulary", "prompt") from None


class Tool(msgspec.Struct):
    """A tool that the model may call or, as the `tool_choice`, the one that it must call."""

    function: chat_fields.Function
    type: Literal["function"] = "function"


class ChatBody(Body, kw_only=True):  # type: ignore[call-arg]
    """A conversation to answer. `model` names an adapter or the base, whose chat template makes the prompt."""

    messages: list[chat_fields.Message]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Tool] = msgspec.field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    documents: list[Json] | None = None
    chat_template_kwargs: Json = msgspec.field(default_factory=dict)

    def request(self, base: str) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise RequestError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        chat = chat_fields.make_chat(
            self.messages,
            self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            documents=self.documents,
        )
        length_field = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        return self._request(
            base,
            prompts=(chat,),
            wire_names={"prompt": "messages", "logprobs": "top_logprobs", "max_tokens": length_field},
            tools=self._tools(),
            max_tokens=getattr(self, length_field),
            logprobs=self.top_logprobs if self.logprobs else None,
        )

    def _tools(self) -> Tools | None:
        functions = [tool.function for tool in self.tools]
        parallel = self.parallel_tool_calls
        if isinstance(self.tool_choice, Tool):
            required = self.tool_choice.function["name"]
            return fields.make_tools(functions, choice="required", name=required, parallel=parallel)
        return fields.make_tools(functions, choice=self.tool_choice, parallel=parallel)


BodyType = TypeVar("BodyType", bound=Body)


def parse(given: Json, kind: type[BodyType]) -> BodyType:
    """Validates a body, and refuses a field that would change the answer but is not supported."""
    for name in sorted(given.keys() & UNSUPPORTED.keys()):
        if name not in kind.__struct_fields__ and given[name] not in UNSUPPORTED[name]:
            raise fields.unsupported(name, *UNSUPPORTED[name])
    return validate(given, kind)
