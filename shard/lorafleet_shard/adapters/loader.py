"""The loader process: reads, validates and packs adapters, away from the step thread's GIL.

It remembers nothing. The router decides what stays in the disk cache, so a new loader can
take over from one that died.
"""

import os
from functools import cached_property
from pathlib import Path

import grpc
import torch

from lorafleet_proto import shard_pb2 as pb
from lorafleet_proto import shard_pb2_grpc
from lorafleet_shard.adapters import packed, sources
from lorafleet_shard.adapters.added_tokens import read_added_tokens
from lorafleet_shard.adapters.layout import choose_layout
from lorafleet_shard.adapters.peft_reader import PeftAdapter
from lorafleet_shard.errors import AdapterError, AdapterNotFoundError
from lorafleet_shard.models.checkpoint import Reader, open_checkpoint
from lorafleet_shard.models.families import describe

READ_ATTEMPTS = 3
FILE_SLACK_BYTES = 16 << 20


class Loader(shard_pb2_grpc.ShardServicer):
    def __init__(self, launch: pb.Launch) -> None:
        torch.set_num_threads(max(1, min(4, (os.cpu_count() or 1) // 4)))
        self._model = describe(Path(launch.model_dir))
        self._layout = choose_layout(self._model, launch.triton)
        self._dtype: torch.dtype = getattr(torch, launch.dtype)
        self._sources = sources.Sources(launch.adapter_dirs, launch.named_adapters)
        self._launch, self._cache = launch, Path(launch.cache_dir)

    def PrepareAdapter(self, request: pb.PrepareRequest, context: grpc.ServicerContext) -> pb.PrepareReply:
        try:
            return self.prepare(request)
        except AdapterNotFoundError:
            context.abort(grpc.StatusCode.NOT_FOUND, "no such adapter")
        except AdapterError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:1200])  # gRPC caps the size of a status
        except OSError as error:
            context.abort(grpc.StatusCode.INTERNAL, f"cannot write to --cache-dir: {error.strerror}")

    def ReleaseAdapter(self, request: pb.ReleaseRequest, context: grpc.ServicerContext) -> pb.ReleaseReply:
        (self._cache / request.digest).unlink(missing_ok=True)
        return pb.ReleaseReply()

    def ListAdapters(self, request: pb.ListRequest, context: grpc.ServicerContext) -> pb.ListReply:
        return pb.ListReply(names=self._sources.names(request.limit or None))

    def prepare(self, request: pb.PrepareRequest) -> pb.PrepareReply:
        folder = self._sources.find(request.name)
        if request.find_only:
            return pb.PrepareReply()
        tables = 2 * self._model.vocab * self._model.hidden
        for _ in range(READ_ATTEMPTS):
            stamp = sources.stamp(folder)
            known = request.digest and (self._cache / request.digest).is_file()
            if known and (stamp == request.stamp or sources.is_being_written(folder)):
                return pb.PrepareReply(unchanged=True)
            # Even float64 weights that fill the pool, saved with both of the base's tables, are smaller than this.
            files = sources.read_files(
                folder, 8 * (request.max_pages * self._layout.page_elements + tables) + FILE_SLACK_BYTES
            )
            if sources.stamp(folder) == stamp:
                break
        else:
            raise AdapterError("its files keep changing; try again when they are written")

        adapter, text_files = PeftAdapter(files, self._model, lambda name: self._base(name)), _text_files(files)
        reply = pb.PrepareReply(stamp=stamp, text_files=text_files, added_tokens=read_added_tokens(files))
        reply.vocab_size = adapter.reduced.vocab
        reply.invocation.extend(adapter.invocation)
        contents, pages = packed.pack(adapter.reduced, self._model, self._layout, self._dtype)
        if len(pages) > request.max_pages:
            raise AdapterError(
                f"it needs {pages.nbytes:,} bytes, but the whole adapter pool has "
                f"{request.max_pages * pages[0].nbytes:,}; raise --adapter-memory-fraction or --memory-limit"
            )
        text = sorted(text_files.items()), [token.SerializeToString() for token in reply.added_tokens]
        reply.digest, reply.pages = adapter.digest(text), len(pages)
        self._cache.mkdir(parents=True, exist_ok=True)
        reply.file_bytes = packed.write(self._cache / reply.digest, contents, pages)
        return reply

    @cached_property
    def _base(self) -> Reader:
        if self._launch.dummy_weights:
            raise AdapterError("it builds on the base model's weights, which --load-format dummy does not have")
        return open_checkpoint(Path(self._launch.model_dir), self._model, torch.device("cpu"), torch.float32)


def _text_files(files: dict[str, bytes]) -> dict[str, str]:
    texts = {}
    for name in files.keys() & sources.TEXT_FILES:
        try:
            texts[name] = files[name].decode("utf-8-sig")
        except UnicodeDecodeError:
            raise AdapterError(f"{name} is not UTF-8 text") from None
    return texts
