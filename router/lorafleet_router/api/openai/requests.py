"""OpenAI's request bodies, with vLLM's and LoRAX's additions, and their translation to a `Request`."""

from array import array
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from lorafleet_router.api import fields
from lorafleet_router.api.http.bodies import json_object, validate
from lorafleet_router.errors import RequestError
from lorafleet_router.request import ANY_OBJECT, Blend, Chat, Constraint, Json, Prompt, Request

COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions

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
    "documents": ([],),
    "modalities": (["text"],),
    "audio": (),
    "reasoning_effort": (),
    "web_search_options": (),
    "chat_template": (),
    "continue_final_message": (False,),
    "adapter_id": ("",),
    "api_token": (),
    "tool_prompt": (),
    "guideline": (),
    # Only one of the two routes has these:
    "echo": (False,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
}
TokenId = Annotated[str, msgspec.Meta(pattern="^[0-9]{1,10}$")]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class StructuredOutputs(msgspec.Struct):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: str | None = None


class Body(msgspec.Struct, kw_only=True):
    model: str | None = None
    n: int = 1
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 1
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    seed: int | None = None
    repetition_penalty: float = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    logit_bias: dict[TokenId, float] = {}
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    ignore_eos_token: bool = False
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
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

    def _request(self, base: str, names: dict[str, str], **own: Any) -> Request:
        field, constraint = self._constraint()
        return Request(
            model=self._model(base),
            n=self.n,
            min_tokens=self.min_tokens,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            seed=self.seed,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            constraint=constraint,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
            stop_token_ids=tuple(self.stop_token_ids),
            keep_stop=self.include_stop_str_in_output,
            ignore_eos=self.ignore_eos or self.ignore_eos_token,
            add_special_tokens=self.add_special_tokens,
            truncate=self.truncate_prompt_tokens,
            stream=self.stream,
            wire_names=names | {"constraint": field, "truncate": "truncate_prompt_tokens"},
            **own,
        )

    def _model(self, base: str) -> str | Blend | None:
        is_base = self.model in (None, "", base)
        if self.blend is None and self.merged_adapters is None:
            return None if is_base else fields.adapter_name(self.model or "", self.adapter_source)
        if not is_base or (self.blend is not None and self.merged_adapters):
            raise RequestError(400, "give only one of an adapter in model, blend and merged_adapters", "model")
        if self.merged_adapters:
            return self.merged_adapters.blend(self.adapter_source)
        return Blend(tuple(self.blend or ()), tuple((self.blend or {}).values()))

    def _constraint(self) -> tuple[str, Constraint | None]:
        """With the field that gave it."""
        nested = self.structured_outputs
        for name in ("grammar", "structural_tag"):
            if getattr(nested, name) is not None:
                message = f"structured_outputs.{name} is not supported; give json, regex or choice"
                raise RequestError(400, message, "structured_outputs", "unsupported_parameter")
        given: list[tuple[str, Any, Any]] = [
            *(("structured_outputs", kind, getattr(nested, kind)) for kind in ("json", "regex", "choice")),
            *((f"guided_{kind}", kind, getattr(self, f"guided_{kind}")) for kind in ("json", "regex", "choice")),
        ]
        found = [
            (field, Constraint(kind, json_object(value, field) if kind == "json" and isinstance(value, str) else value))
            for field, kind, value in given
            if value is not None
        ]
        if nested.json_object:
            found.append(("structured_outputs", ANY_OBJECT))
        if self.response_format and (constraint := self.response_format.constraint()):
            found.append(("response_format", constraint))
        if len(found) > 1:
            raise RequestError(400, "give only one of a schema, a regex and a choice for the answer", found[0][0])
        return found[0] if found else ("response_format", None)


class CompletionBody(Body, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: int | None = None
    echo: bool = False

    def request(self, base: str) -> Request:
        length = COMPLETION_TOKENS if self.max_tokens is None else self.max_tokens
        return self._request(
            base, {}, prompts=self._take_prompts(), max_tokens=length, logprobs=self.logprobs, echo=self.echo
        )

    def _take_prompts(self) -> tuple[Prompt, ...]:
        """The body lets go of its lists, since it lives on while the request waits for its adapter."""
        given: Any = self.prompt
        self.prompt = ""
        if isinstance(given, str) or (kinds := set(map(type, given))) <= {int}:
            given = [given]
        elif int in kinds:
            raise RequestError(400, "prompt mixes token ids with whole prompts", "prompt")
        try:
            return tuple(prompt if isinstance(prompt, str) else array("q", prompt) for prompt in given)
        except OverflowError:
            raise RequestError(400, "prompt has a token id of over 64 bits, outside the vocabulary", "prompt") from None


class Tool(msgspec.Struct):
    function: fields.Function
    type: Literal["function"] = "function"


class ChatBody(Body, kw_only=True):
    messages: list[fields.Message]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    chat_template_kwargs: Json = {}

    def request(self, base: str) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise RequestError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        variables = {"add_generation_prompt": self.add_generation_prompt} | self.chat_template_kwargs
        length = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        wanted = self.tool_choice
        choice, name = ("required", wanted.function.name) if isinstance(wanted, Tool) else (wanted, None)
        return self._request(
            base,
            {"prompt": "messages", "logprobs": "top_logprobs", "max_tokens": length},
            prompts=(Chat([message.for_template() for message in self.messages], variables),),
            max_tokens=getattr(self, length),
            logprobs=self.top_logprobs if self.logprobs else None,
            tools=fields.tools([tool.function for tool in self.tools], choice, name, self.parallel_tool_calls),
        )


B = TypeVar("B", bound=Body)


def parse(given: Json, kind: type[B]) -> B:
    for name in sorted(given.keys() & UNSUPPORTED.keys()):
        if name not in kind.__struct_fields__ and given[name] not in UNSUPPORTED[name]:
            raise fields.unsupported(name, *UNSUPPORTED[name])
    return validate(given, kind)
