"""A reply as it is stored until the job can judge it: as it came, less the job's credentials."""

from collections.abc import Callable

import lz4.block
import msgspec

from rowferry.core.credentials import names_credential
from rowferry.core.wire import Reply


class _StoredHeaders(dict[str, str]):
    def get(self, name: str, /) -> str | None:  # type: ignore[override]
        return super().get(name.lower())

    def to_dict(self) -> dict[str, str]:
        return dict(self)


def harmless_headers(headers: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if not names_credential(name)}


def packed(reply: Reply, conceal: Callable[[str], str]) -> bytes:
    headers = {name: conceal(value) for name, value in harmless_headers(reply.headers.to_dict()).items()}
    stored: bytes = lz4.block.compress(msgspec.msgpack.encode((reply.status, headers, _changed(reply.body, conceal))))
    return stored


def unpacked(stored: bytes, url: str, reveal: Callable[[str], str]) -> Reply:
    status, headers, body = msgspec.msgpack.decode(lz4.block.decompress(stored))
    revealed = _StoredHeaders({name: reveal(value) for name, value in headers.items()})
    return Reply(status, revealed, _changed(body, reveal), url)


def _changed(body: bytes, change: Callable[[str], str]) -> bytes:
    """Bytes that are no UTF-8 pass through as they are."""
    return change(body.decode(errors="surrogateescape")).encode(errors="surrogateescape")
