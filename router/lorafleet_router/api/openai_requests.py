"""OpenAI's request bodies, and their translation to a `Request`."""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from lorafleet_router.errors import RequestError
from lorafleet_router.request import Blend, Chat, Request

COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions

# Fields of OpenAI and vLLM that would change the answer, each with the values that leave it as it is.
# Any other field that is not declared below, such as `user` or `metadata`, is ignored.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "length_penalty": (1,),
    "use_beam_search": (False,),
    "logit_bias": ({},),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "truncate_prompt_tokens": (),
    "prompt_logprobs": (),
    "prompt_embeds": (),
    "cache_salt": (),
    "response_format": ({"type": "text"},),
    "structured_outputs": ({},),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "documents": ([],),
    "modalities": (["text"],),
    "audio": (),
    "reasoning_effort": (),
    "web_search_options": (),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "adapter_id": ("",),
    "adapter_source": ("local",),
    "api_token": (),
    "ignore_eos_token": (False,),
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


Weight = Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)]


class MergedAdapters(msgspec.Struct):
    """LoRAX's."""

    ids: list[str]
    weights: list[Weight]
    merge_strategy: Literal["linear", "ties", "dare_linear", "dare_ties"] | None = None
    density: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    majority_sign_method: Literal["total", "frequency"] | None = None

    def blend(self) -> Blend:
        strategy = self.merge_strategy or "linear"
        if len(self.ids) != len(self.weights):
            raise RequestError(
                400, f"merged_adapters has {len(self.ids)} ids and {len(self.weights)} weights", "merged_adapters"
            )
        if strategy != "linear" and not self.density:
            raise RequestError(400, f"{strategy} needs a density above 0, or nothing would be left", "merged_adapters")
        return Blend(
            tuple(self.ids), tuple(self.weights), strategy, self.density or 1, self.majority_sign_method == "frequency"
        )


class Body(msgspec.Struct, kw_only=True):
    model: str | None = None
    max_tokens: int | None = None
    temperature: float = 1
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    seed: int | None = None
    stop: str | list[str] = []
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    ignore_eos: bool = False
    return_token_ids: bool = False
    blend: dict[str, Weight] | None = None
    merged_adapters: MergedAdapters | None = None

    def _model(self, base: str) -> str | Blend | None:
        if self.blend is None and self.merged_adapters is None:
            return self.model
        if self.model not in (None, "", base) or (self.blend is not None and self.merged_adapters):
            raise RequestError(400, "give only one of an adapter in model, blend and merged_adapters", "model")
        if self.merged_adapters:
            return self.merged_adapters.blend()
        return Blend(tuple(self.blend or ()), tuple((self.blend or {}).values()))

    def _request(
        self, base: str, prompt: str | list[int] | Chat, max_tokens: int | None, logprobs: int | None
    ) -> Request:
        return Request(
            model=self._model(base),
            prompt=prompt,
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            seed=self.seed,
            logprobs=logprobs,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
            ignore_eos=self.ignore_eos,
            stream=self.stream,
        )


class CompletionBody(Body, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: int | None = None
    add_special_tokens: bool = True

    def request(self, base: str) -> Request:
        prompt: Any = self.prompt
        if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
            prompt = prompt[0]
        if isinstance(prompt, list) and not set(map(type, prompt)) <= {int}:
            raise RequestError(
                400, "prompt must be one text or one list of token ids; send a request for each", "prompt"
            )
        if not self.add_special_tokens:
            raise _unsupported("add_special_tokens", True)
        return self._request(
            base, prompt, COMPLETION_TOKENS if self.max_tokens is None else self.max_tokens, self.logprobs
        )


class TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class Message(msgspec.Struct):
    role: str
    content: str | list[TextPart]
    name: str | None = None
    tool_calls: list[Any] | None = None


class ChatBody(Body, kw_only=True):
    messages: list[Message]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    add_special_tokens: bool = False

    def request(self, base: str) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise RequestError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        if self.add_special_tokens:
            raise _unsupported("add_special_tokens", False)
        messages = []
        for message in self.messages:
            if message.tool_calls:
                raise _unsupported("tool_calls", [])
            content = message.content
            text = content if isinstance(content, str) else "\n".join(part.text for part in content)
            messages.append({"role": message.role, "content": text} | ({"name": message.name} if message.name else {}))
        request = self._request(base, Chat(messages), self.max_tokens, self.top_logprobs if self.logprobs else None)
        if self.max_completion_tokens is None:
            return request
        return replace(request, max_tokens=self.max_completion_tokens, length_field="max_completion_tokens")


B = TypeVar("B", bound=Body)


def parse(fields: dict[str, Any], kind: type[B]) -> B:
    for name in sorted(fields.keys() & UNSUPPORTED.keys()):
        if fields[name] not in UNSUPPORTED[name]:
            raise _unsupported(name, *UNSUPPORTED[name])
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        field = re.search(r"(?:at `\$\.|^Object missing required field `(?=\w+`$))(\w+)", str(error))
        raise RequestError(400, str(error)[:1000], field[1] if field else None) from None


def _unsupported(name: str, *neutral: Any) -> RequestError:
    allowed = "".join(f", or set it to {msgspec.json.encode(value).decode()}" for value in neutral[:1])
    return RequestError(400, f"{name} is not supported; leave it out{allowed}", name, "unsupported_parameter")
