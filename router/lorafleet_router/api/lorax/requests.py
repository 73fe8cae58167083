"""LoRAX's request body, and its translation to a `Request`. Its client sends null for whatever is unset."""

from typing import Annotated, Any

import msgspec

from lorafleet_router.api import fields
from lorafleet_router.errors import RequestError
from lorafleet_router.request import Request

Positive = Annotated[int, msgspec.Meta(ge=1)]
WIRE_NAMES = {
    "model": "adapter_id",
    "prompt": "inputs",
    "n": "best_of",
    "max_tokens": "max_new_tokens",
    "logprobs": "return_k_alternatives",
    "echo": "decoder_input_details",
    "constraint": "response_format",
}
AS_THEY_ARE = "temperature top_k top_p typical_p seed repetition_penalty frequency_penalty presence_penalty truncate"


class Parameters(msgspec.Struct):
    adapter_id: str | None = None
    adapter_source: fields.AdapterSource | None = None
    merged_adapters: fields.MergedAdapters | None = None
    api_token: str | None = None
    max_new_tokens: Positive | None = None
    best_of: Positive | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: Positive | None = None
    top_p: float | None = None
    typical_p: float | None = None
    seed: Annotated[int, msgspec.Meta(ge=0)] | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    stop: list[str] | None = None
    ignore_eos_token: bool | None = None
    return_full_text: bool | None = None
    watermark: bool | None = None
    truncate: Positive | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    return_k_alternatives: Positive | None = None
    response_format: fields.ResponseFormat | None = None

    @property
    def samples(self) -> bool:
        shaped = any(value not in (None, 1) for value in (self.temperature, self.top_p, self.typical_p))
        return self.temperature != 0 and bool(self.do_sample or shaped or self.top_k)


class GenerateBody(msgspec.Struct):
    inputs: Annotated[str, msgspec.Meta(min_length=1)]
    parameters: Parameters = msgspec.field(default_factory=Parameters)
    stream: bool = False

    def request(self, stream: bool) -> Request:
        p = self.parameters
        best_of = self.parameters.best_of or 1
        for name in ("api_token", "watermark"):
            if getattr(p, name):
                raise fields.unsupported(name)
        for wrong, message in (
            (p.adapter_id and p.merged_adapters, "give only one of adapter_id and merged_adapters"),
            (best_of > 1 and (stream or not p.samples), "best_of above 1 needs sampling, and cannot be streamed"),
            (p.decoder_input_details and stream, "decoder_input_details cannot be streamed"),
        ):
            if wrong:
                raise RequestError(400, message)
        given: dict[str, Any] = {name: value for name in AS_THEY_ARE.split() if (value := getattr(p, name)) is not None}
        if not p.samples:
            given["temperature"] = 0
        blend = p.merged_adapters and p.merged_adapters.blend(p.adapter_source)
        reports = stream or p.details or p.decoder_input_details or best_of > 1
        return Request(
            model=blend or fields.adapter_name(p.adapter_id or "", p.adapter_source),
            prompts=(self.inputs,),
            n=best_of,
            max_tokens=p.max_new_tokens,
            constraint=p.response_format.constraint() if p.response_format else None,
            logprobs=(p.return_k_alternatives or 0) if reports else None,
            echo=bool(p.decoder_input_details),
            stop=tuple(p.stop or ()),
            keep_stop=True,
            ignore_eos=bool(p.ignore_eos_token),
            stream=stream,
            wire_names=WIRE_NAMES | ({"model": "merged_adapters"} if blend else {}),
            **given,
        )
