"""`lorafleet batch`: runs a file in OpenAI's batch format against a server. The output is the record of progress."""

import asyncio
import codecs
import fcntl
import json
import random
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import aiohttp
from tqdm import tqdm

from lorafleet.cli.remote import json_headers, server_url
from lorafleet_router.errors import StartError

ROUTES = ("/v1/chat/completions", "/v1/completions")
PATIENCE = 60  # seconds in which no request gets through, before the run stops
FIRST_DELAY = 0.25
LONGEST_DELAY = 8
Json = dict[str, Any]


class Job(NamedTuple):
    id: str  # from its line number
    custom_id: str | None
    fields: Json
    problem: str | None


def run(source: Path, target: Path, url: str, key: str | None, concurrency: int) -> str:
    try:
        if not source.is_file():
            raise StartError(f"IN {str(source)!r} is not a file")
        if target.exists() and target.samefile(source):
            raise StartError("IN and OUT are the same file")
        with target.open("a+b") as output:
            try:
                fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StartError(f"another run is writing to {target}") from None
            done = _finished(output)
            earlier = Counter(done.get(_key(job)) for job in _jobs(source))
            with tqdm(total=earlier.total(), initial=earlier.total() - earlier[None], unit="request") as progress:
                batch = Batch((job for job in _jobs(source) if _key(job) not in done), output, progress)
                asyncio.run(batch.run(url, key, concurrency))
    except OSError as error:
        raise StartError(str(error)) from None
    except UnicodeDecodeError as error:
        raise StartError(f"IN begins as UTF-16, but is not: {error.reason}") from None
    outcomes = earlier + batch.outcomes
    return f"{outcomes[True]:,} succeeded and {outcomes[False]:,} failed; the results are in {target}"


class Batch:
    def __init__(self, jobs: Iterator[Job], output: BinaryIO, progress: "tqdm[Any]") -> None:
        self.outcomes = Counter[bool | None]()
        self._jobs = jobs
        self._output = output
        self._progress = progress

    async def run(self, url: str, key: str | None, concurrency: int) -> None:
        connector = aiohttp.TCPConnector(limit=0)
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=30)
        base = server_url(url).removesuffix("/v1")
        headers = json_headers(key)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout, headers=headers) as session:
            workers = [asyncio.create_task(self._work(session, base)) for _ in range(concurrency)]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
                await asyncio.wait(workers)

    async def _work(self, session: aiohttp.ClientSession, url: str) -> None:
        for job in self._jobs:
            result: Json = {"id": job.id, "custom_id": job.custom_id, "response": None, "error": None}
            if job.problem:
                result["error"] = {"code": "invalid_line", "message": job.problem}
            else:
                result["response"] = response = await self._send(session, url, job.fields)
                if response["status_code"] != 200:
                    error = response["body"]["error"]
                    result["error"] = {"code": error.get("code") or error.get("type"), "message": error.get("message")}
            self._output.write(json.dumps(result, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
            self._output.flush()
            self.outcomes[result["error"] is None] += 1
            self._progress.update()

    async def _send(self, session: aiohttp.ClientSession, url: str, fields: Json) -> Json:
        """What is not the line's fault is not recorded as its result, so that a later run tries it again."""
        delay = FIRST_DELAY
        waited = 0.0
        while True:
            status = 0
            body = None
            try:
                async with session.post(url + fields["url"], json=fields["body"] | {"stream": False}) as response:
                    status = response.status
                    request_id = response.headers.get("x-request-id")
                    body = await response.json(content_type=None)
                error = None if status == 200 else body["error"]
                trouble = f"status {status}: {error and error['message']}"
            except (aiohttp.ClientError, TimeoutError, ValueError, TypeError, KeyError) as failure:
                trouble = f"status {status}" if status else str(failure) or repr(failure)
                body = None
            # A 404 or 503 that names a field is about this line's adapter, not about the server.
            its_own = status in (200, 400, 413, 500) or (_param(body) and (status != 503 or waited > PATIENCE / 4))
            if body is not None and its_own:
                return {"status_code": status, "request_id": request_id, "body": body}
            passing = status in (429, 502, 503, 504) or (status in (0, 200) and self.outcomes)
            if not passing or waited > PATIENCE:
                raise StartError(f"{url} gave no answer ({trouble}); the same command goes on from here")
            await asyncio.sleep(delay * random.uniform(0.5, 1.5))
            delay, waited = min(LONGEST_DELAY, 2 * delay), 0 if status == 429 else waited + delay


def _param(body: Json | None) -> Any:
    return body and body["error"].get("param")


def _key(job: Job) -> tuple[str, str | None]:
    """A sound line is known by its custom_id, so that lines may be added or mended between runs."""
    return (job.id, job.custom_id) if job.problem else ("", job.custom_id)


def _finished(output: BinaryIO) -> dict[tuple[str, str | None], bool]:
    """Whether each result so far is a success. A last line that an interruption cut short is removed."""
    done = {}
    end = output.seek(0)
    for number, line in enumerate(output, 1):
        if not line.endswith(b"\n") and b'{"id": "batch_req_'.startswith(line[:18]):
            output.truncate(end)
            break
        end += len(line)
        try:
            if line.strip():
                result = json.loads(line)
                done["" if result["response"] else result["id"], result["custom_id"]] = result["error"] is None
        except (ValueError, TypeError, KeyError):
            raise StartError(f"line {number} of {output.name} is not a batch's result; name another OUT") from None
    return done


def _jobs(source: Path) -> Iterator[Job]:
    with source.open("rb") as file:
        encoding = "utf-16" if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    seen: set[str | None] = set()
    with source.open(encoding=encoding, errors="surrogateescape") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                fields = json.loads(line.encode())
                problem = _problem(fields, seen)
            except (ValueError, RecursionError) as error:
                fields = {}
                problem = f"it is not valid JSON: {error}"
            name = fields.get("custom_id") if isinstance(fields, dict) else None
            name = name if isinstance(name, str) else None
            if not problem:
                seen.add(name)
            yield Job(f"batch_req_{number}", name, fields, problem and f"line {number}: {problem}")


def _problem(fields: Any, seen: set[str | None]) -> str | None:
    if not isinstance(fields, dict) or not isinstance(fields.get("custom_id"), str):
        return "it must be an object with a text as custom_id"
    if fields["custom_id"] in seen:
        return "an earlier line has the same custom_id"
    if str(fields.get("method", "POST")).upper() != "POST" or fields.get("url") not in ROUTES:
        return f"method must be POST, and url {' or '.join(ROUTES)}"
    return None if isinstance(fields.get("body"), dict) else "body must be an object"
