"""Who is asking: from a key to a tenant and what it may use. Keys are kept as hashes, and never shown."""

import hashlib
import json
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

import msgspec

from lorafleet_router.config import Settings
from lorafleet_router.errors import RequestError, StartError

Text = Annotated[str, msgspec.Meta(pattern=r"\S")]


class Tenant(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: Text
    adapters: tuple[str, ...] = ()  # patterns; the base is open to all
    weight: Annotated[float, msgspec.Meta(ge=0.001, le=1000)] = 1
    max_concurrent_requests: Annotated[int, msgspec.Meta(ge=1)] | None = None

    def may_use(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.adapters)


class _Entry(Tenant, frozen=True, kw_only=True):
    key: Text


class _File(msgspec.Struct, forbid_unknown_fields=True):
    tenants: Annotated[list[_Entry], msgspec.Meta(min_length=1)]


OPERATOR = Tenant("", ("*",))


class Access:
    def __init__(self, settings: Settings) -> None:
        entries = _read(Path(settings.tenants).expanduser()) if settings.tenants else []
        self._is_open = not (entries or settings.api_key)
        self._admin = _hash(settings.admin_key) if settings.admin_key else None
        own = {_hash(key): OPERATOR for key in (settings.api_key, settings.admin_key) if key}
        self._tenants = own | {_hash(e.key): Tenant(*msgspec.structs.astuple(e)[:-1]) for e in entries}
        if len(self._tenants) < len(own) + len(entries) or len({entry.name for entry in entries}) < len(entries):
            raise StartError("--tenants: each tenant needs a name and a key of its own")

    def tenant(self, key: str) -> Tenant:
        if tenant := OPERATOR if self._is_open else self._tenants.get(_hash(key)):
            return tenant
        raise RequestError(401, "send a valid key, as 'Authorization: Bearer KEY'", code="invalid_api_key")

    def is_operator(self, key: str) -> bool:
        """Whether it may use every adapter, and so know their names."""
        return self._is_open or self._tenants.get(_hash(key)) is OPERATOR

    def check_admin(self, key: str, loopback: bool) -> None:
        if not self._admin and not loopback:
            raise RequestError(404, "admin routes exist only with --admin-key, or on a loopback listener")
        if self.tenant(key) is not OPERATOR or self._admin not in (None, _hash(key)):
            raise RequestError(403, "this route needs the --admin-key")


def bearer(authorization: str) -> str:
    scheme, _, key = authorization.partition(" ")
    return key if scheme.lower() == "bearer" else ""


def _hash(key: str) -> bytes:
    return hashlib.sha256(key.strip().encode(errors="surrogateescape")).digest()


def _read(path: Path) -> list[_Entry]:
    try:
        text = path.read_text("utf-8-sig")
        return msgspec.convert(
            json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text), _File
        ).tenants
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise StartError(f"--tenants: cannot read {path}: {error}") from None
