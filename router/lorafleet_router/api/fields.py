"""The parts of a request that several wire formats share.

/openapi.json publishes the name and the docstring of each class here, so those are written for users of the API.
"""

from typing import Annotated, Any, Literal

import msgspec

from lorafleet_router.api.chat_fields import Function
from lorafleet_router.errors import RequestError
from lorafleet_router.request import Blend, Json, Tools
from lorafleet_router.sampling_params import ANY_OBJECT, Constraint

MAX_WEIGHT = 1_000_000  # of one adapter in a blend, positive or negative
Weight = Annotated[float, msgspec.Meta(ge=-MAX_WEIGHT, le=MAX_WEIGHT)]
# LoRAX's field for where an adapter lies. Only "s3" has an effect; otherwise the server's flags say where to look.
AdapterSource = Literal["local", "s3", "hub"]


class MergedAdapters(msgspec.Struct):
    """Several adapters to merge for this request, as in LoRAX. There is one weight for each id."""

    ids: list[str]
    weights: list[Weight]
    merge_strategy: Literal["linear", "ties", "dare_linear", "dare_ties"] | None = None
    density: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    majority_sign_method: Literal["total", "frequency"] | None = None

    def blend(self, source: AdapterSource | None) -> Blend:
        strategy = self.merge_strategy or "linear"
        if len(self.ids) != len(self.weights):
            raise RequestError(
                400, f"merged_adapters has {len(self.ids)} ids and {len(self.weights)} weights", "merged_adapters"
            )
        if strategy != "linear" and not self.density:
            raise RequestError(400, f"{strategy} needs a density above 0, or nothing would be left", "merged_adapters")
        names = tuple(adapter_name(name, source) for name in self.ids)
        return Blend(
            names=names,
            weights=tuple(self.weights),
            strategy=strategy,
            density=self.density or 1,
            sign_by_frequency=self.majority_sign_method == "frequency",
        )


class JsonSchema(msgspec.Struct):
    """Holds the JSON Schema that the answer must match."""

    schema: Json | None = None


class ResponseFormat(msgspec.Struct):
    """The answer's form: free text, or JSON. A schema goes in `json_schema`, as at OpenAI, or in `schema`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema: Json | None = None

    def constraint(self) -> Constraint | None:
        schema = self.json_schema.schema if self.json_schema else self.schema
        if self.type == "json_schema" and schema is None:
            raise RequestError(400, "response_format needs json_schema.schema", "response_format")
        if self.type == "text":
            return None
        return ANY_OBJECT if schema is None else Constraint("json", schema)


def make_tools(
    functions: list[Function], *, choice: Any, name: str | None = None, parallel: bool = True
) -> Tools | None:
    """`choice` is "auto", "none" or "required", and `name` is the one function that is required, if any."""
    if not functions and choice != "required":
        return None
    without_nulls = [{key: value for key, value in function.items() if value is not None} for function in functions]
    return Tools(functions=without_nulls, choice=choice, name=name, parallel=parallel)


def adapter_name(name: str, source: AdapterSource | None) -> str:
    """The name to look up. With a source of "s3", LoRAX's clients may leave the s3:// out."""
    return f"s3://{name.removeprefix('s3://')}" if name and source == "s3" else name


def unsupported(name: str, *neutral: Any) -> RequestError:
    """The error for an unsupported field. `neutral` are the values of it that change nothing, and so are accepted."""
    message = f"{name} is not supported; leave it out"
    if neutral:
        message += f", or set it to {msgspec.json.encode(neutral[0]).decode()}"
    return RequestError(400, message, name, "unsupported_parameter")
