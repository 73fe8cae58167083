"""The loader process: reads, validates and packs adapters, away from the step thread's GIL.

It keeps nothing that matters. The router decides what stays in the disk cache, so a new loader
can take over from one that died.
"""

import hashlib
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from itertools import islice
from pathlib import Path

import grpc
import torch
from google.protobuf.json_format import Parse
from tenacity import retry, retry_if_exception_type, stop_after_attempt

from lorafleet_proto import BLEND_PREFIX, shard_pb2_grpc
from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.config.lora_layout import choose_lora_layout
from lorafleet_shard.errors import AdapterError, AdapterNotFoundError, SourceError
from lorafleet_shard.loader.added_tokens import read_added_tokens
from lorafleet_shard.loader.blend import blend
from lorafleet_shard.loader.peft_reader import PeftAdapter
from lorafleet_shard.loader.sources import TEXT_FILES, Snapshot, Source, folders
from lorafleet_shard.lora import packed
from lorafleet_shard.models import load_model_config
from lorafleet_shard.models.checkpoint import Checkpoint

READ_ATTEMPTS = 3
REMEMBERED_REFUSALS = 4096
LARGE_BYTES = 512 << 20  # reading takes up to seven times the files' size, so larger ones go one at a time
FILE_SLACK_BYTES = 16 << 20


class _FilesChangedError(AdapterError):
    """An adapter's files changed while they were being read."""


class Loader(shard_pb2_grpc.ShardServicer):
    """Answers the calls about adapters, for all the shards of one machine."""

    def __init__(self, launch: pb.Launch) -> None:
        torch.set_num_threads(max(1, min(4, (os.cpu_count() or 1) // 4)))
        self._model_config = load_model_config(Path(launch.model_dir), launch.quantize)
        self._parts = [self._model_config.split(launch.shards)[shard] for shard in launch.neighbours]
        self._layout = choose_lora_layout(self._parts[0], launch.triton)
        self._dtype: torch.dtype = getattr(torch, launch.dtype)
        self._refused: dict[tuple[str, str, int], str] = {}  # so that broken files are not fetched again and again
        self._one_large = threading.Lock()
        self._one_restore = threading.Lock()
        self._sources = _open_sources(launch)
        self._launch = launch
        self._cache = Path(launch.cache_dir)

    def PrepareAdapter(self, request: pb.PrepareRequest, context: grpc.ServicerContext) -> pb.PrepareReply:
        with _reported(context):
            if not request.restore:
                return self.prepare(request)
            with self._one_restore:  # every shard of the machine asks
                return pb.PrepareReply(digest=request.digest) if self._has(request.digest) else self.prepare(request)

    def ReleaseAdapter(self, request: pb.ReleaseRequest, context: grpc.ServicerContext) -> pb.ReleaseReply:
        for part in self._parts:
            packed.packed_path(self._cache, request.digest, part.shard).unlink(missing_ok=True)
        return pb.ReleaseReply()

    def ListAdapters(self, request: pb.ListRequest, context: grpc.ServicerContext) -> pb.ListReply:
        reply = pb.ListReply()
        names = list[str]()
        for source in self._sources:
            try:
                names += islice(source.names(), request.limit - len(names) if request.limit else None)
            except SourceError as error:
                reply.problems.append(str(error))
        reply.names.extend(sorted(set(names)))
        return reply

    @retry(retry=retry_if_exception_type(_FilesChangedError), stop=stop_after_attempt(READ_ATTEMPTS), reraise=True)
    def prepare(self, request: pb.PrepareRequest) -> pb.PrepareReply:
        """Finds an adapter, and writes a packed file for each shard unless those in the cache are up to date."""
        self._cache.mkdir(parents=True, exist_ok=True)
        recipe = Parse(request.name[1:], pb.Blend()) if request.name.startswith(BLEND_PREFIX) else None
        names = recipe.names if recipe else [request.name]
        # Even float64 weights that fill the pool, saved with both of the base's tables, are smaller than this.
        pool = request.max_pages * self._layout.page_elements * self._launch.shards
        elements = pool + 4 * self._model_config.vocab_size * self._model_config.hidden_size
        lasts = request.sources or [len(self._sources)] * len(names)

        def look() -> tuple[list[Snapshot], pb.PrepareReply]:
            sources, found = zip(*map(self._look, names, lasts), strict=True)
            stamp = hashlib.sha256(repr([one.stamp for one in found]).encode()).hexdigest()
            trust = min(one.trust_seconds for one in found)
            return list(found), pb.PrepareReply(stamp=stamp, trust_seconds=trust, sources=sources)

        found, reply = look()
        settled = all(snapshot.settled for snapshot in found)
        is_cached = request.digest and self._has(request.digest)
        if request.find_only or (is_cached and (reply.stamp == request.stamp or not settled)):
            reply.unchanged = True
            return reply
        key = (request.name, reply.stamp, request.max_pages)
        if reason := self._refused.get(key):
            raise AdapterError(reason)
        is_large = sum(size for snapshot in found for size in snapshot.sizes.values()) > LARGE_BYTES
        with self._one_large if is_large else nullcontext():
            files = [snapshot.read_all(8 * elements + FILE_SLACK_BYTES) for snapshot in found]
            if look()[1].stamp != reply.stamp:
                raise _FilesChangedError("its files keep changing; try again when they are written")
            try:
                return self._pack(files, recipe, request.max_pages, reply)
            except AdapterError as error:
                if len(self._refused) >= REMEMBERED_REFUSALS:
                    self._refused.clear()
                if settled:  # otherwise a quick repair might leave the stamp as it is
                    self._refused[key] = str(error)
                raise

    def _has(self, digest: str) -> bool:
        return all(packed.packed_path(self._cache, digest, part.shard).is_file() for part in self._parts)

    def _look(self, name: str, last: int) -> tuple[int, Snapshot]:
        """While a folder is being replaced, a later source's adapter of the same name must not stand in."""
        for number, source in enumerate(self._sources[: last + 1]):
            if (snapshot := source.look(name)) and snapshot.is_adapter:
                return number, snapshot
        raise AdapterNotFoundError

    def _pack(
        self, files: list[dict[str, bytes]], recipe: pb.Blend | None, max_pages: int, reply: pb.PrepareReply
    ) -> pb.PrepareReply:
        """A blend has the template and tokens of its first adapter."""
        parts = [PeftAdapter(own, self._model_config, lambda: self._base) for own in files]
        added, reply.plain_tokens = read_added_tokens(files[0])
        reply.MergeFrom(
            pb.PrepareReply(text_files=_text_files(files[0]), added_tokens=added, base_name=parts[0].base_name)
        )
        text = sorted(reply.text_files.items()), [token.SerializeToString() for token in reply.added_tokens]
        lora_weights = parts[0].lora_weights
        if recipe:
            how = (
                list(recipe.weights),
                recipe.strategy,
                recipe.density,
                recipe.sign_by_frequency,
                parts[0].default_scaling(4),
            )
            reply.digest = hashlib.sha256(repr(([part.digest(text) for part in parts], how)).encode()).hexdigest()
            lora_weights = blend(recipe, parts, self._model_config.vocab_size, seed=int(reply.digest[:8], 16))
        reply.invocation.extend(parts[0].invocation)
        # All are packed before any is written, so that a refusal leaves nothing behind.
        packs = [
            packed.pack(lora_weights.for_shard(part), part, self._layout, self._dtype, max_pages)
            for part in self._parts
        ]
        reply.digest = reply.digest or parts[0].digest(text)
        reply.pages = max(len(pages) for _, pages in packs)
        reply.rank = lora_weights.rank
        reply.vocab_size = lora_weights.vocab_size
        for part, (header, pages) in zip(self._parts, packs, strict=True):
            reply.file_bytes += packed.write(packed.packed_path(self._cache, reply.digest, part.shard), header, pages)
        return reply

    @cached_property
    def _base(self) -> Checkpoint:
        if self._launch.dummy_weights:
            raise AdapterError("it builds on the base model's weights, which --load-format dummy does not have")
        return Checkpoint(Path(self._launch.model_dir), self._model_config, torch.device("cpu"), torch.float32)


def _open_sources(launch: pb.Launch) -> list[Source]:
    """The libraries for remote sources are slow to import, so only those in use are."""
    found: list[Source] = [folders.NamedFolders(launch.named_adapters)]
    for root in launch.adapter_dirs:
        if root.startswith("s3://"):
            from lorafleet_shard.loader.sources.s3 import S3Source

            found.append(S3Source(root))
        else:
            found.append(folders.FolderSource(root))
    if launch.hub:
        from lorafleet_shard.loader.sources.hub import HubSource

        found.append(HubSource(Path(launch.cache_dir)))
    return found


@contextmanager
def _reported(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except AdapterNotFoundError:
        context.abort(grpc.StatusCode.NOT_FOUND, "no such adapter")
    except AdapterError as error:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:1200])  # gRPC caps the size of a status
    except SourceError as error:
        context.abort(grpc.StatusCode.INTERNAL, str(error))
    except OSError as error:
        context.abort(grpc.StatusCode.INTERNAL, f"cannot write to --cache-dir: {error.strerror}")


def _text_files(files: dict[str, bytes]) -> dict[str, str]:
    texts = {}
    for name in files.keys() & TEXT_FILES:
        try:
            texts[name] = files[name].decode("utf-8-sig")
        except UnicodeDecodeError:
            raise AdapterError(f"{name} is not UTF-8 text") from None
    return texts
