"""Joins a connector to a run, which learns its streams only when the connector has been asked."""

from collections.abc import Iterable

from rowferry.airbyte.connector.progress import ConnectorCursor
from rowferry.airbyte.connector.source import ConnectorSource, OnStream
from rowferry.core.protocols import Level, Screen, Sieve, Stream
from rowferry.core.reading import Page, Partition
from rowferry.core.rows import Block
from rowferry.http.oauth2 import Vault
from rowferry.job.job import Job


class _Naming:
    """Counts a stream that has no rows, so that it is in the summary and its old file is replaced."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen

    def admit(self, page: Page, partition: Partition, lines: bytes | None) -> list[Block]:
        if page.stream and not page.rows:
            return [Block(stream=page.stream, size=0, lines=b"")]
        return self._screen.admit(page, partition, lines)

    def finish(self) -> Iterable[Block]:
        return self._screen.finish()


def connector_stream(job: Job, screen: Screen, sieve: Sieve | None, vault: Vault, on_stream: OnStream) -> Stream:
    """`on_stream` hears of each stream before anything is read."""
    source = ConnectorSource(job, vault, on_stream)
    return Stream(job.streams[0].name, [Level(source)], ConnectorCursor(), _Naming(screen), sieve=sieve)


async def secret_places(job: Job, vault: Vault) -> set[str]:
    """Where the connector's spec says that its config holds a secret."""
    return await ConnectorSource(job, vault, lambda stream, is_incremental, key_fields: None).secret_places()
