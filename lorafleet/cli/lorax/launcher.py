"""`lorax-launcher`: starts the server from LoRAX's command line and environment variables."""

import argparse
import ipaddress
import os
import sys
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from lorafleet import cli
from lorafleet.cli.lorax.flags import HARMLESS, HONOURED, LISTS, NOT_NEEDED, REFUSED, SWITCHES, by_flag
from lorafleet.launch import hub
from lorafleet_router.config import Settings
from lorafleet_router.errors import StartError

DEFAULT_MODEL = "mistralai/Mistral-7B-Instruct-v0.1"
SAME = (
    "dtype port adapter-memory-fraction max-concurrent-requests max-total-tokens max-input-length "
    "max-batch-prefill-tokens max-batch-total-tokens num-shard otlp-endpoint"
)
CHUNK_TOKENS = 8192  # no device's default step is larger
Report = Callable[[str], None]


def main() -> NoReturn:
    def start() -> None:
        given = read(sys.argv[1:], os.environ)
        settings = translate(given, os.environ, lambda note: print(f"Note: {note.replace('`', '')}", file=sys.stderr))
        if "download-only" in given:
            print(hub.model_folder(settings.model, hub.EVERYTHING))
        else:
            from lorafleet.launch.launcher import launch

            launch(settings)

    cli.run_and_exit(start)


def read(argv: Sequence[str], environment: Mapping[str, str]) -> dict[str, Any]:
    """The flags that are set, each on the command line or else by its variable."""
    text = "Starts lorafleet from LoRAX's flags. Each also reads the variable of its name, such as MODEL_ID."
    parser = argparse.ArgumentParser("lorax-launcher", description=text, allow_abbrev=False)
    fates = dict(HONOURED)
    for word, reasons in (("not needed", NOT_NEEDED), ("refused", REFUSED)):
        fates |= {flag: f"{word}: {reason}" for flag, reason in by_flag(reasons).items()}
    for flag, fate in fates.items():
        kind: dict[str, Any] = {"action": "store_true"} if flag in SWITCHES else {"metavar": "VALUE"}
        kind |= {"action": "extend", "nargs": "+"} if flag in LISTS else {}
        parser.add_argument(*["-p"] * (flag == "port"), f"--{flag}", dest=flag, help=fate.replace("`", ""), **kind)
    given = {}
    for flag, value in vars(parser.parse_args(argv)).items():
        text = "" if flag == "env" else environment.get(flag.upper().replace("-", "_"), "").strip()
        if not value and text and not (flag in SWITCHES and text.lower() in ("false", "0")):
            value = [item.strip() for item in text.split(",")] if flag in LISTS else text
        if value:
            given[flag] = value
    return given


def translate(given: dict[str, Any], environment: MutableMapping[str, str], report: Report) -> Settings:
    """What LoRAX leaves unsaid comes from LORAFLEET_ variables, and then from the defaults."""
    refusals = [
        f"--{flag}: {reason.replace('`', '')}"
        for flag, reason in by_flag(REFUSED).items()
        if flag in given and str(given[flag]).lower() not in HARMLESS.get(flag, ())
    ]
    if refusals:
        raise StartError("\n  ".join(["these flags, or their variables, cannot be honoured:", *refusals]))
    for flag, reason in by_flag(NOT_NEEDED).items():
        if flag in given:
            report(f"--{flag} is not needed: {reason}")
    _pass_on_variables(given, environment)

    name = model = given.get("model-id", DEFAULT_MODEL)
    if not Path(model).is_dir():
        name, _, revision = model.partition("@")
        model = "@".join(filter(None, (name, given.get("revision", revision))))
    line = [f"--{flag}={given[flag]}" for flag in SAME.split() if flag in given]
    line += [f"--cors-allow-origin={origin}" for origin in given.get("cors-allow-origin", ())]
    line += [f"--host={given['hostname']}"] if _is_address(given.get("hostname", "")) else []
    line += ["--log-format=json"] if "json-output" in given else []
    if (quantize := given.get("quantize", "").lower()) in ("awq", "gptq"):
        report(f"--quantize {quantize} is not needed: the checkpoint says how it is quantised")
    elif quantize:
        line.append(f"--quantize={quantize}")
    source = _source(given, "default-adapter-source")
    # LoRAX has no gRPC port, so two of its servers on one machine must not fight over one here.
    usual = {"HOST": "0.0.0.0", "PORT": "3000", "GRPC_PORT": "0", "SERVED_MODEL_NAME": name}
    usual["ADAPTER_SOURCE"] = "hub" if source == "hub" else "local"
    variables = {f"LORAFLEET_{variable}": value for variable, value in usual.items()} | dict(environment)
    settings = _with_adapters(cli.parse(["serve", *line, "--", model], variables)[1], given)

    if source != "hub" and not settings.adapter_dir:
        report("requests can use only the adapters inside the folders or buckets listed in LORAFLEET_ADAPTER_DIR")
    shared = environment.get("LORAX_USE_GLOBAL_HF_TOKEN") == "1"
    if settings.adapter_source == "hub" and environment.get("HF_TOKEN") and not shared:
        report("unlike in LoRAX, every request can use the adapters that the server's Hub token can read")
    return _with_lengths_that_fit(_with_shards(settings, given, environment), report)


def _pass_on_variables(given: dict[str, Any], environment: MutableMapping[str, str]) -> None:
    """To those that the Hub's and S3's libraries read."""
    account = environment.get("R2_ACCOUNT_ID")
    for variable, value in (
        ("HF_HUB_CACHE", given.get("huggingface-hub-cache")),
        ("HF_TOKEN", environment.get("HUGGING_FACE_HUB_TOKEN") or environment.get("HF_API_TOKEN")),
        ("AWS_ENDPOINT_URL", account and f"https://{account}.r2.cloudflarestorage.com"),
        ("AWS_ENDPOINT_URL", environment.get("S3_ENDPOINT_URL")),
    ):
        if value:
            environment[variable] = value


def _source(given: dict[str, Any], flag: str) -> str:
    flag = flag if flag in given else "adapter-source"
    if (source := str(given.get(flag, "hub")).lower()) not in ("hub", "local", "s3"):
        raise StartError(f"--{flag} is {source!r}, but the only sources are hub, local and s3")
    return source


def _with_adapters(settings: Settings, given: dict[str, Any]) -> Settings:
    """Those to fetch at start keep the names that LoRAX's clients have for them."""
    wanted = dict.fromkeys(given.get("preloaded-adapter-ids", ()), "preloaded-adapter-source")
    wanted |= {given["adapter-id"]: "adapter-source"} if "adapter-id" in given else {}
    for name, flag in wanted.items():
        if (source := _source(given, flag)) == "hub":
            settings = replace(settings, adapter_source="hub")
        elif source == "s3":
            name = f"s3://{name.removeprefix('s3://').rstrip('/')}"
            folders = dict.fromkeys((*settings.adapter_dir, name.rpartition("/")[0]))
            settings = replace(settings, adapter_dir=tuple(folders))
        if source == "local":
            settings = replace(settings, lora_modules=(*settings.lora_modules, (name, name)))
        else:
            settings = replace(settings, preload_adapter=(*settings.preload_adapter, name))
        if flag == "adapter-source":
            settings = replace(settings, default_adapter=name)
    return settings


def _with_shards(settings: Settings, given: dict[str, Any], environment: Mapping[str, str]) -> Settings:
    if (sharded := given.get("sharded", "").lower()) not in ("", "true", "false"):
        raise StartError(f"--sharded is {sharded!r}, but must be true or false")
    if not (settings.num_shard or settings.shard_address or sharded == "false" or settings.device == "cpu"):
        devices = list(filter(str.strip, environment.get("CUDA_VISIBLE_DEVICES", "").split(",")))
        settings = replace(settings, num_shard=len(devices) or None)
    if sharded == "true" and (settings.num_shard or 1) < 2 and not settings.shard_address:
        raise StartError("--sharded true needs a --num-shard above 1, or several devices in CUDA_VISIBLE_DEVICES")
    return settings


def _with_lengths_that_fit(settings: Settings, report: Report) -> Settings:
    """LoRAX starts with lengths past the model's context, and needs a step that holds the longest prompt."""
    if (settings.max_batch_prefill_tokens or 0) >= CHUNK_TOKENS:
        report("--max-batch-prefill-tokens is not needed: a prompt of any length runs in smaller chunks")
        settings = replace(settings, max_batch_prefill_tokens=None)
    if not (settings.max_total_tokens or settings.max_input_length):
        return settings
    context = hub.read_model_config(settings.model).max_model_len
    if (settings.max_total_tokens or 0) > context:
        report(f"--max-total-tokens is lowered to {context:,}, the model's context")
        settings = replace(settings, max_total_tokens=None)
    if (settings.max_input_length or 0) >= (total := settings.max_total_tokens or context):
        report(f"--max-input-length is lowered to {total - 1:,}, which leaves one new token")
        settings = replace(settings, max_input_length=None)
    return settings


def _is_address(text: str) -> bool:
    """A container sets HOSTNAME to its own name, which LoRAX passes over in the same way."""
    try:
        return bool(ipaddress.ip_address(text))
    except ValueError:
        return False
