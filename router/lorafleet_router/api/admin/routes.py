"""The operator's routes: the state of each adapter, and loading, unloading and pinning. Two of them are vLLM's."""

from typing import Annotated

import msgspec
from aiohttp import web

from lorafleet_router.adapters.registry import AdapterRegistry
from lorafleet_router.api.http.bodies import read_body, takes
from lorafleet_router.api.http.middleware import REPORT, STATE, bearer_key, json_response
from lorafleet_router.request import MAX_NAME_LENGTH, OPERATOR, Request
from lorafleet_router.sampling_params import SamplingParams

routes = web.RouteTableDef()
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_NAME_LENGTH)]


class Named(msgspec.Struct):
    name: Name


class Unload(msgspec.Struct):
    lora_name: Name


class Load(Unload):
    lora_path: Name
    load_inplace: bool = False


@routes.get("/v1/adapters")
async def states(http: web.Request) -> web.Response:
    """Admin: the state of each adapter."""
    return json_response({"object": "list", "data": await _catalog(http).states()})


@routes.post("/v1/adapters/load")
@routes.post("/v1/adapters/unload")
@routes.post("/v1/adapters/pin")
@routes.post("/v1/adapters/unpin")
@takes(Named)
async def act(http: web.Request) -> web.Response:
    """Admin: changes where an adapter is kept."""
    catalog = _catalog(http)
    action = http.path.rpartition("/")[2]
    name = (await read_body(http, Named)).name
    if action == "unload":
        catalog.unload(name)
    elif action == "unpin":
        catalog.unpin(name)
    else:
        if action == "pin":
            await catalog.pin(name)
        await _bring_to_device(http, name)
    return json_response(catalog.describe([name])[0])


@routes.post("/v1/load_lora_adapter")
@takes(Load)
async def load(http: web.Request) -> web.Response:
    """Admin, as in vLLM: names an adapter, and loads it."""
    catalog, body = _catalog(http), await read_body(http, Load)
    await catalog.add_name(body.lora_name, body.lora_path, body.load_inplace)
    await _bring_to_device(http, body.lora_name)
    return web.Response(text=f"Success: LoRA adapter '{body.lora_name}' added successfully.")


@routes.post("/v1/unload_lora_adapter")
@takes(Unload)
async def unload(http: web.Request) -> web.Response:
    """Admin, as in vLLM: unloads an adapter."""
    catalog, body = _catalog(http), await read_body(http, Unload)
    catalog.unload(body.lora_name)
    return web.Response(text=f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


def _catalog(http: web.Request) -> AdapterRegistry:
    state = http.app[STATE]
    state.access.check_admin(bearer_key(http), state.loopback)
    return state.ready().catalog


async def _bring_to_device(http: web.Request, name: str) -> None:
    """By generating one token, which takes its fair turn and proves that the adapter runs."""
    request = Request(model=name, prompts=([0],), params=SamplingParams(max_tokens=1), always_adapted=True)
    async with http.app[STATE].ready().admission.admit(request, OPERATOR, http[REPORT]) as generation:
        await generation.whole()
