"""The migration from stored format 1. No other file knows that format.

In format 1 each run had a database of its own, `run.db` or a PostgreSQL schema, and the job's memory was a late copy of
what the runs had done. `migrate` gathers all of them into one store. It builds that beside the old memory, and one
rename commits it. Only then are the runs' databases deleted, so a kill at any moment leaves one format whole.

What needs the job itself waits for `adopt`, which the first command that has the job calls. Digests cannot be
converted, so `request_digester` makes the old kind, for comparing a row until it has been given the new.
"""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote

import lz4.block
import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace
from xxhash import xxh3_64_hexdigest, xxh3_128_digest

from rowferry.core.cursor import rank
from rowferry.core.errors import JobError, ReadError, damaged
from rowferry.core.known import ALREADY_SENT, DIGEST_BYTES, KEYLESS, Known, keyed_identity
from rowferry.core.ranges import Ranges
from rowferry.core.reading import projected, scope_of
from rowferry.core.recovery import INTERRUPTED, Recovery, is_touched
from rowferry.core.retry import KEYED
from rowferry.core.rows import (
    FAILED,
    FRESH,
    NOT_SENT,
    SUCCEEDED,
    UNKNOWN,
    Block,
    Entry,
    History,
    Key,
    Mark,
    Progress,
    Receipt,
    Result,
    Row,
    Verdict,
    alike_rows,
    block_of,
    result_of,
    troubled,
)
from rowferry.core.secrets import PASSWORD_IN_URL, Secrets
from rowferry.core.values import Missing, from_json, from_json_lines, to_json, to_sorted_json
from rowferry.job import spec
from rowferry.job.inputs import StreamPlan, leaves
from rowferry.job.job import Job
from rowferry.job.request import REPLY_NAMES, RequestPlan
from rowferry.state import schema
from rowferry.state.answers import proving
from rowferry.state.bag import Bag
from rowferry.state.database import Database, Sqlite, Statement, creating, in_bulk
from rowferry.state.disk import sync_folder, tail_of
from rowferry.state.facets import Keying, Owner, Restart, Written
from rowferry.state.fold import Folded, Folder
from rowferry.state.home import FolderHome, Memory
from rowferry.state.lane import OwnedLane, append_block, pack
from rowferry.state.ledger import Balance, opening_ledger
from rowferry.state.loaded import noting_loaded
from rowferry.state.outputs import OutputRow, Outputs, replacing
from rowferry.state.reading import counting, read_positions, scope_in_run
from rowferry.state.report import RunDirectory, relative_to, resolved
from rowferry.state.rows import Rows, remembering
from rowferry.state.runs import Answers, Run, prefix_of
from rowferry.state.store import Store, adding_lanes, saving, setting
from rowferry.template.expression import BadExpression, Names, Scope

PAGE = 1000
LIVE_SECONDS = 30
_NOT_COMPARED = "format 1"
"""In place of a job's fingerprint, until `adopt` has found the job to be the same."""


# What format 1 stored


class _KnownRun(Struct):
    id: str
    directory: str
    idempotent: bool
    keyed: bool
    has_output: bool
    partial: bool = False
    key: str = ""
    again: bool = False
    keeps_input: bool = False
    streams: dict[str, bool] = {}
    targets: list[str] = []
    settings: str = ""


class _Past(Struct, frozen=True):
    verdict: Verdict | None = None
    progress: Progress = FRESH
    previous: tuple[Any, str] | None = None
    generation: int = 0
    exported_number: int | None = None
    repeat: bool = False


class _Block(Struct):
    stream: str
    size: int
    numbers: list[int] | None = None
    offsets: list[int] | None = None
    keys: list[Key] | None = None
    digests: list[bytes] | None = None
    pasts: dict[int, _Past] = {}


class _Result(Struct, array_like=True):
    seq: int
    number: int
    status: int | None
    digest: bytes
    key: Key = None
    retries: int = 0
    output: bytes | None = None
    verdict: Verdict | None = None
    past: _Past | None = None
    stream: str = ""
    data: bytes | None = None


class _Entry(Struct, array_like=True):
    at: float
    marks: list[Mark] = []
    intents: list[list[int]] = []
    results: list[_Result] = []
    loaded: int = 0


class Migrated(Struct):
    """The facet `migrated`: what `adopt` and the old digests still need."""

    run: int = 0
    job_fingerprint: str = ""
    settings_fingerprint: str = ""
    first_settings: str = ""
    streams: dict[str, bool] = {}
    """The last run's, and whether each was incremental."""
    replaced_files: list[str] = []
    leftovers: list[str] = []
    """The runs' directories that may still hold their databases."""
    is_adopted: bool = False


class _OldRun:
    """A run of format 1, with its database if that is still there."""

    def __init__(self, home: Path, stored: Any) -> None:
        self.ordinal, finished, settled, folded, packed = stored
        self.known = msgspec.msgpack.decode(packed, type=_KnownRun)
        self.finished, self.settled = bool(finished), bool(settled)
        self.folded: dict[int, int] = msgspec.msgpack.decode(folded)
        self.directory = RunDirectory(resolved(self.known.directory, home))
        self.record: dict[str, Any] = self.directory.read_label() if self.directory.label.is_file() else {}
        self.risks: list[str] = self.record.get("risks", [])
        self._generations: dict[int, int] = {}
        self.db: Database | None = None

    @property
    def is_incremental(self) -> bool:
        return any(self.known.streams.values()) and not self.known.partial

    def open(self, is_latest: bool, stack: ExitStack) -> bool:
        """False if there is nothing in its database that the memory lacks, or nothing left of it."""
        if not self.record:
            if not (self.settled or self.known.idempotent):
                raise JobError(
                    f"An earlier run did not finish, and its directory {self.directory.path} is gone, so what it sent "
                    "is not known. Put the directory back. To send every row again, use `rowferry state JOB --reset`."
                )
            return False
        is_clean = self.settled and self.record.get("state") == "completed"
        if is_clean and not self.known.partial and not is_latest:
            return False
        if not self.record.get("lanes"):
            if not (self.directory.path / "run.db").is_file():
                raise damaged(self.directory.path, "run.db is missing")
            self.db = stack.enter_context(closing(Sqlite(self.directory.path / "run.db", 1)))
        elif not is_clean or os.environ.get("ROWFERRY_DATABASE_URL"):
            self.db = self._on_cluster(stack)
        return self.db is not None

    def _on_cluster(self, stack: ExitStack) -> Database | None:
        from rowferry.state.postgres import Postgres, cluster_address

        db = stack.enter_context(closing(Postgres(cluster_address(), _schema_of(self.known.id))))
        if not db.has_table("format"):
            if self.settled:
                return None
            raise JobError(f"The cluster's database does not hold the run {self.known.id}. Is it the right one?")
        reports = [
            from_json(value) for (value,) in db.read("SELECT value FROM notes WHERE substr(name, 1, 7) = 'report '")
        ]
        if any(not report["done"] and report["at"] >= time.time() - LIVE_SECONDS for report in reports):
            raise JobError(f"Workers of the earlier release are still at the run {self.known.id}. Stop them first.")
        return db

    def read(self, sql: str, *parameters: object) -> list[Any]:
        assert self.db is not None
        return self.db.read(sql, parameters)

    def note(self, name: str, default: Any = None) -> Any:
        found = self.read("SELECT value FROM notes WHERE name = ?", name)
        return msgspec.json.decode(found[0][0]) if found else default

    def lanes(self) -> list[tuple[int, int]]:
        """Each with its ack level."""
        return self.read("SELECT lane, ack_level FROM lanes ORDER BY lane")

    def entries(self, lane: int, after: int = 0, condition: str = "") -> Iterator[tuple[int, _Entry]]:
        while found := self.read(
            f"SELECT id, entry FROM journal WHERE lane = ? AND id > ? {condition} ORDER BY id LIMIT 4", lane, after
        ):
            for after, entry in found:
                yield after, msgspec.msgpack.decode(entry, type=_Entry)

    def blocks(self, lane: int, start: int) -> Iterator[Block]:
        """Held ones are left out, as they will be read again."""
        sql = """SELECT start, first_number, head, lines FROM spool WHERE lane = ? AND start >= ? AND NOT EXISTS
                 (SELECT 1 FROM holds WHERE holds.lane = spool.lane AND holds.start = spool.start AND holds.size > 0)
                 ORDER BY start LIMIT 1"""
        while found := self.read(sql, lane, start):
            start, first, head, lines = found[0]
            old = msgspec.msgpack.decode(head, type=_Block)
            if xxh3_64_hexdigest(lines[8:]) != lines[:8].hex():
                raise damaged(self.directory.path, "a block's checksum is wrong")
            block = Block(
                stream=old.stream, size=old.size, lines=lz4.block.decompress(lines[8:]), start=start, keys=old.keys
            )
            block.numbers = old.numbers or [first + offset for offset in old.offsets or range(old.size)]
            block.requests, block.contents = (old.digests, None) if self.known.keyed else (None, old.digests)
            for index, number in enumerate(block.numbers):
                if index in old.pasts or (self.risks and not self.known.keyed):
                    block.histories[index] = self.history(old.pasts.get(index), number)
            yield block
            start = block.stop

    def pending(self, lane: int, ack_level: int) -> Iterator[list[Row]]:
        """The rows to send that have no result. One that was in flight has its progress and its idempotency key."""
        lowest = self.read("SELECT min(start) FROM spool WHERE lane = ? AND start >= ?", lane, ack_level)[0][0]
        if lowest is None:
            return
        entries = (self._for_recovery(entry) for _, entry in self.entries(lane, 0, f"AND highest >= {int(lowest)}"))
        recovery = Recovery(entries)
        begun = []
        for block in self.blocks(lane, ack_level):
            if block.start > max(recovery.touched, default=0):
                break
            begun += [row for row in recovery.unfinished(block.rows(), self.risks) if row.seq in recovery.touched]
        keys = self.idempotency_keys([(row.stream, row.number, row.history.progress) for row in begun])
        for block in self.blocks(lane, ack_level):
            rows = recovery.unfinished(block.rows(), self.risks)
            for row in rows:
                if row.history.progress.idempotency_key:
                    row.history = _with_key(row.history, keys)
            yield rows

    def _for_recovery(self, entry: _Entry) -> Entry:
        """Format 1 stored no idempotency keys, but any request may have had one."""
        marks = [*entry.marks, *(Mark(seqs, FRESH, True) for seqs in entry.intents)]
        for mark in marks:
            mark.progress = replace(mark.progress, idempotency_key="not yet worked out")
        return Entry(entry.at, marks, [], [Result(result.seq, 0, None, b"") for result in entry.results])

    def idempotency_keys(self, rows: list[tuple[str, int, Progress]]) -> dict[int, str]:
        """By batch, as format 1 derived them. A single row in doubt is a batch of one."""
        batches: dict[int, list[tuple[str, int, Progress]]] = {}
        for row in sorted(rows, key=lambda row: row[2].batch_index):
            if row[2].batch and row[2].doubt_since is not None and self.risks[row[2].step] == KEYED:
                batches.setdefault(row[2].batch, []).append(row)
        keys = {}
        for batch, members in batches.items():
            named = [(stream, number, self._generations.get(number, 0)) for stream, number, _ in members]
            progress = members[0][2]
            digits = hashlib.sha256(to_json([self.known.id, progress.step, progress.round, named])).hexdigest()
            keys[batch] = f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-a{digits[17:20]}-{digits[20:32]}"
        return keys

    def history(self, past: _Past | None, number: int) -> History:
        past = past or _Past()
        if past.generation:
            self._generations[number] = past.generation
        return History(
            past.verdict,
            past.progress,
            identity="" if self.known.keyed else _keyless(self.ordinal, past.exported_number or number),
            malformed=bool(past.verdict and past.verdict.classification == "invalid_row"),
            occurrence=int(past.repeat),
            previous=past.previous,
            mends=past.previous is not None,
            exported_number=past.exported_number,
        )

    def result(self, old: _Result) -> Result:
        history = self.history(old.past, old.number)
        if old.verdict and old.verdict.classification == "invalid_row":
            history = replace(history, malformed=True)  # format 1 did not say whether the input or the job was at fault
        if self.known.keyed and old.key is None:
            history = replace(history, identity=_keyless(self.ordinal, old.number))
        content, request = (b"", old.digest) if self.known.keyed else (old.digest, b"")
        about = (old.key, old.stream or "input", old.retries, old.output, old.verdict, history, old.data)
        return Result(old.seq, old.number, old.status, content, request, *about)


def _keyless(ordinal: int, number: object) -> str:
    return f"{KEYLESS}old.{ordinal}.{number}"


def _with_key(history: History, keys: dict[int, str]) -> History:
    return replace(history, progress=replace(history.progress, idempotency_key=keys.get(history.progress.batch, "")))


def _schema_of(run_id: str) -> str:
    return "rowferry_" + re.sub(r"\W", "_", run_id.lower(), flags=re.ASCII)


# The migration


def migrate(home: FolderHome, memory: Memory) -> None:
    """The caller holds the job's lock."""
    path = home.file_of(memory)
    with suppress(_AlreadyMigrated), ExitStack() as stack:
        scratch = stack.enter_context(closing(Sqlite(None)))
        store = Store(stack.enter_context(creating(path, schema.SQLITE, schema.VERSION)))
        try:
            old = stack.enter_context(closing(Sqlite(path, 1)))
        except JobError:
            raise _AlreadyMigrated from None
        store.take()
        _Migration(home.path, memory, old, store, scratch).run()
    with closing(Store(home.open(memory))) as store:
        store.take()
        _clear_leftovers(store, home.path)


class _AlreadyMigrated(Exception):
    """By another process, between our look at the file and our taking the lock."""


class _Migration:
    def __init__(self, home: Path, memory: Memory, old: Database, store: Store, scratch: Sqlite) -> None:
        self._home, self._memory, self._old, self._store = home, memory, old, store
        stored = old.read("SELECT ordinal, finished, settled, folded, run FROM runs ORDER BY ordinal")
        self._runs = [_OldRun(home, each) for each in stored]
        self._scratch = scratch
        scratch.write(
            [("CREATE TABLE later (value PRIMARY KEY) WITHOUT ROWID", ()), ("CREATE TABLE named (digest)", ())]
        )
        self._prefixes: dict[str, str] = {}
        self._migrated = Migrated()

    def run(self) -> None:
        store, latest = self._store, self._runs[-1] if self._runs else None
        store.write(self._facets())
        store.write(self._copying_keys())
        store.write(self._copying_outputs())
        self._copy_positions(self._old, None)
        for old in reversed(self._runs):
            self._take_run(old, old is latest)
        store.write(self._copying_sent())
        self._migrated.leftovers = [old.known.directory for old in self._runs if old.record]
        store.write([setting("migrated", self._migrated), setting("adopts", True)])

    def _facets(self) -> Iterator[Statement]:
        yield setting("id", self._old.read("SELECT id FROM identity")[0][0])
        name, latest = self._memory.name, self._runs[-1].known if self._runs else None
        is_file = name.endswith((".yaml", ".yml", ".json"))
        yield setting("owner", Owner(f"../{name}" if is_file else None, 0, None, latest.targets if latest else []))
        yield setting("streams", list(latest.streams) if latest else None)
        keyed = [old.known for old in self._runs if old.known.keyed]
        keys = {stream: known.key for known in keyed for stream in known.streams or ["input"]}
        self._prefixes = {stream: f"{number}:" for number, stream in enumerate(keys, 1)}
        yield setting("keys", [Keying(stream, "", key) for stream, key in keys.items()])
        column_sets = []
        for (packed,) in self._old.read("SELECT DISTINCT columns FROM sent"):
            column_sets += [each for each in msgspec.msgpack.decode(packed) if each not in column_sets]
        yield setting("columns", column_sets)
        self._migrated.first_settings = next((old.known.settings for old in self._runs if old.known.settings), "")

    def _label(self, old: _OldRun) -> Run:
        known, record = old.known, old.record
        input_file = record.get("input_file")
        if input_file not in (None, "-"):
            input_file = relative_to(resolved(str(input_file), old.directory.path), self._home)
        fingerprint = record.get("fingerprints", {}).get("input")
        return Run(
            number=old.ordinal,
            id=known.id,
            created_at=record.get("created_at", 0),
            directory=known.directory,
            input_file=input_file,
            answers=Answers(**{name: record.get(name, False) for name in ("skip_invalid", "skip_sent", "again")}),
            job_fingerprint=_NOT_COMPARED,
            input_fingerprint=fingerprint,
            risks=old.risks,
            prefixes=self._prefixes if known.keyed and old.risks else {},
            reads=record.get("reads", False),
            partial=known.partial or (bool(record) and not fingerprint),
            incremental=[
                name for name, is_incremental in known.streams.items() if is_incremental and not known.partial
            ],
            has_output=known.has_output and bool(old.risks),
            keeps_input=known.keeps_input and bool(old.risks),
            updates_output=known.keyed,
            lanes=record.get("lanes", 0),
            again_since=old.ordinal if known.again else 0,
            accepted=True,
            cleared=True,
            until=0,
            finished=True,
            state=record.get("state", "completed"),
            resumed=record.get("resumed", False),
            halt_reason=record.get("halt_reason"),
        )

    def _identity(self, stream: str, key: Key) -> str:
        return keyed_identity(prefix_of(self._prefixes, stream), key)

    # The old memory

    def _pages(self, table: str, columns: str, key: str, start: tuple[Any, ...]) -> Iterator[list[Any]]:
        sql = (
            f"SELECT {columns} FROM {table} WHERE ({key}) > ({', '.join('?' * len(start))}) ORDER BY {key} LIMIT {PAGE}"
        )
        while found := self._old.read(sql, start):
            start = found[-1][: len(start)]
            yield found

    def _copying_keys(self) -> Iterator[Statement]:
        idempotent = {old.ordinal: old.known.idempotent for old in self._runs}
        for page in self._pages("keys", "*", "stream, key", ("", "")):
            rows = []
            for stream, key, ordinal, outcome, digests, repeats, packed in page:
                progress = msgspec.msgpack.decode(packed, type=Progress) if packed else FRESH
                if outcome not in (FAILED, UNKNOWN):
                    progress = replace(progress, step=0, bodies="")
                requests = digests if repeats else digests[-DIGEST_BYTES:]
                row = Known(self._identity(stream, key), b"", requests, outcome, ordinal, 0, int(repeats), ordinal)
                row.created_by = ordinal if progress.applied else 0
                row.in_doubt, row.progress = outcome == UNKNOWN and not idempotent.get(ordinal), progress
                rows.append(row)
            yield from remembering(rows)

    def _copying_outputs(self) -> Iterator[Statement]:
        """A keyless row that has an output is given a row of its own here. The others come from `sent`."""
        sent, version = Bag(digests for page in self._sent() for *_, digests in page), 0
        for page in self._pages("outputs", "*", "version", (0,)):
            outputs, delivered = [], []
            for version, stream, identity, ordinal, number, *place, succeeded, line in page:
                key, occurrence = b"", 0
                if isinstance(identity, str):
                    sql = "SELECT count(*) FROM outputs WHERE identity = ? AND stream = ? AND version < ?"
                    occurrence = self._old.read(sql, (identity, stream, version))[0][0]
                    key, identity = identity.encode(), self._identity(stream, identity)
                else:
                    row = Known(_keyless(ordinal, number), identity, b"", SUCCEEDED, ordinal, number, 0, ordinal)
                    delivered += [row] if succeeded else []
                    identity = row.identity
                outputs.append(
                    OutputRow(
                        identity, occurrence, stream, place[0], place[1], version, ordinal, succeeded, key, line or b""
                    )
                )
            for index in sent.take([row.content for row in delivered]):
                _mark_applied(delivered[index])
                self._name(delivered[index].content)
            yield from replacing([], outputs)
            yield from remembering(delivered)
        issued = self._old.read("SELECT seq FROM sqlite_sequence WHERE name = 'outputs'")
        yield setting("folded", Folded({}, issued[0][0] if issued else version))

    def _sent(self) -> Iterator[list[Any]]:
        return self._pages("sent", "rowid, ordinal, digests", "rowid", (0,))

    def _name(self, digest: bytes) -> None:
        """One of the digests in `sent` has a row now."""
        self._scratch.write([("INSERT INTO named VALUES (?)", (digest,))])

    def _copying_sent(self) -> Iterator[Statement]:
        def named() -> Iterator[bytes]:
            after = 0
            while found := self._scratch.read(
                f"SELECT rowid, digest FROM named WHERE rowid > ? LIMIT {PAGE}", (after,)
            ):
                after = found[-1][0]
                yield b"".join(digest for _, digest in found)

        has_row = Bag(named())
        for page in self._sent():
            rows = []
            for record, ordinal, joined in page:
                digests = _split(joined)
                taken = has_row.take(digests)
                for index, digest in enumerate(digests):
                    if index not in taken:
                        rows.append(
                            Known(
                                _keyless(ordinal, f"{record}.{index}"), digest, b"", SUCCEEDED, ordinal, 0, 0, ordinal
                            )
                        )
                        _mark_applied(rows[-1])
                if len(rows) >= 10 * PAGE:
                    yield from remembering(rows)
                    rows = []
            yield from remembering(rows)

    def _copy_positions(self, source: Database, run: Run | None) -> None:
        """`run` is given for a run's own database, which also has what its plain streams have seen."""

        def statements() -> Iterator[Statement]:
            if run is None or run.incremental:
                yield from (("DELETE FROM positions", ()), ("DELETE FROM seen", ()))
                yield "INSERT INTO positions VALUES (?, ?)", list(read_positions(source).items())
            after, sql = (
                0,
                "SELECT id, scope, owner, mark, digests FROM seen WHERE id > ? AND held = 0 ORDER BY id LIMIT 100",
            )
            while found := source.read(sql, (after,)):
                for after, scope, owner, mark, digests in found:  # noqa: B007 (the last id is the next query's)
                    if run and scope.partition("/")[0] not in run.incremental:
                        scope = scope_in_run(run, scope)
                    yield (
                        "INSERT INTO seen (scope, owner, held, mark, digests) VALUES (?, ?, 0, ?, ?)",
                        (scope, owner, mark, digests),
                    )

        self._store.write(statements())

    # The runs, from the latest back

    def _take_run(self, old: _OldRun, is_latest: bool) -> None:
        run = self._label(old)
        with ExitStack() as stack:
            is_open = old.open(is_latest, stack)
            if is_latest and not is_open:
                run.id = f"before {run.id}"  # only its summary is left to say what it did
            self._store.write([saving(run), opening_ledger(run, Balance())])
            if is_open:
                _finish_renames(old)
                self._take_troubled(old, run)
                if is_latest:
                    self._take_latest(old, run)
                else:
                    self._close_earlier(old, run)
        self._note_for_earlier_runs(old)

    def _take_troubled(self, old: _OldRun, run: Run) -> None:
        """The failed and unknown rows that the memory had heard of, and that no later run has had the last word on."""
        folder = Folder(self._store, run)
        retried = {outcome: old.note(f"retried {outcome}", {}) for outcome in (FAILED, UNKNOWN)}
        for lane, _ in old.lanes():
            unknown: list[Result] = []
            for number, entry in old.entries(lane, 0, "" if old.known.partial else "AND troubled = 1"):
                is_folded = number <= old.folded.get(lane, 0) or not old.risks
                results: list[Result] = []
                for result in map(old.result, entry.results):
                    is_put_back = troubled(result.verdict) and number <= retried[result.outcome].get(str(lane), 0)
                    if is_folded and troubled(result.verdict) and not is_put_back and self._still_stands(result, old):
                        (unknown if result.outcome == UNKNOWN else results).append(result)
                    if result.history and result.history.exported_number:
                        self._remember(f"corrected {old.ordinal} {result.history.exported_number}")
                self._fold_troubled(folder, lane, results, old)
            keys = old.idempotency_keys(
                [(each.stream, each.number, (each.history or History()).progress) for each in unknown]
            )
            for result in unknown:
                result.history = _with_key(result.history or History(), keys)
                result.request = result.request or result.content  # all that is on record of a keyless row's request
            self._fold_troubled(folder, lane, unknown, old)

    def _fold_troubled(self, folder: Folder, lane: int, results: list[Result], old: _OldRun) -> None:
        for result in results:
            was_in_sent = result.outcome == UNKNOWN or bool(result.history and result.history.progress.applied)
            if result.content and result.was_sent and was_in_sent:
                self._name(result.content)
            if result.content and not old.is_incremental:
                self._remember(f"{old.ordinal} {result.content.hex()}")
        if results:
            folder.fold_results(lane, results)

    def _still_stands(self, result: Result, old: _OldRun) -> bool:
        later = [each for each in self._runs if each.ordinal > old.ordinal]
        is_read_again = any(not (each.known.partial or each.is_incremental) for each in later)
        if result.key is not None and result.was_sent:
            sql = "SELECT ordinal, outcome, digests FROM keys WHERE stream = ? AND key = ?"
            found = self._old.read(sql, (result.stream, str(result.key)))
            return (
                bool(found) and found[0][:2] == (old.ordinal, result.outcome) and found[0][2].endswith(result.request)
            )
        if result.outcome == UNKNOWN:  # one that was not sent only repeats what an earlier run has on record
            return result.was_sent and (not old.known.idempotent or not is_read_again)
        shown = (result.history and result.history.exported_number) or result.number
        if any(self._recalls(f"corrected {each.ordinal} {shown}") for each in later if each.known.partial):
            return False
        if old.known.idempotent or not result.was_sent:
            return not is_read_again
        return not self._recalls(result.content.hex()) and not any(
            self._recalls(f"{each.ordinal} {result.content.hex()}") for each in later
        )

    def _note_for_earlier_runs(self, old: _OldRun) -> None:
        """A keyless row that failed earlier has been delivered if this run sent its twin."""
        has_earlier = old is not self._runs[0]
        if has_earlier and not old.is_incremental:
            for (joined,) in self._old.read("SELECT digests FROM sent WHERE ordinal = ?", (old.ordinal,)):
                self._scratch.write(
                    in_bulk("INSERT OR IGNORE INTO later VALUES (?)", [(each.hex(),) for each in _split(joined)])
                )

    def _remember(self, value: str) -> None:
        self._scratch.write([("INSERT OR IGNORE INTO later VALUES (?)", (value,))])

    def _recalls(self, value: str) -> bool:
        return bool(self._scratch.read("SELECT 1 FROM later WHERE value = ?", (value,)))

    def _close_earlier(self, old: _OldRun, run: Run) -> None:
        """An earlier run is open only if a `--retry` of it was interrupted."""
        if old.settled or not old.risks:
            return
        folder = Folder(self._store, run)
        for lane, ack_level in old.lanes():
            for _, entry in old.entries(lane, old.folded.get(lane, 0)):
                results = _news(list(map(old.result, entry.results)))
                folder.fold_results(lane, results)
                if run.has_output:
                    folder.fold_outputs(lane, results)
            for rows in old.pending(lane, ack_level):
                folder.fold_results(lane, [result for result in map(_left_open, rows) if result])

    def _take_latest(self, old: _OldRun, run: Run) -> None:
        store, fingerprints = self._store, old.record["fingerprints"]
        self._migrated.run, self._migrated.streams = run.number, old.known.streams
        self._migrated.job_fingerprint = fingerprints["job"]
        self._migrated.settings_fingerprint = fingerprints.get("settings", "")
        self._migrated.replaced_files = old.note("replaces the files of", [])
        names = [name for (name,) in old.read("SELECT name FROM streams")]
        run.finished, run.until = old.finished, old.note("until")
        run.names_streams, run.corrects = names != ["input"], old.note("adds to its file", False)
        run.published = names if old.note("published") else []
        column_sets = store.facet("columns", list[Any]) or []
        column_sets += [each for each in old.note("digest columns", []) if each not in column_sets]
        store.write([saving(run), setting("columns", column_sets), *adding_lanes(run.lanes)])
        store.write([("UPDATE counters SET next = ? WHERE lane = ?", old.read("SELECT next, lane FROM counters"))])
        self._copy_reading(old, run)
        self._copy_journal(old, run)
        for lane, ack_level in () if old.finished else old.lanes():
            if old.risks:
                self._spool_pending(old, run, lane, ack_level)
            else:
                store.write(_copying_blocks(old, lane, ack_level))

    def _copy_reading(self, old: _OldRun, run: Run) -> None:
        assert old.db is not None
        counts = [
            counting(run.number, name, reader, records - left_out, left_out)
            for name, reader, records, left_out in old.read("SELECT * FROM streams")
        ]
        held = [
            counting(run.number, name, name, -size, -left_out)
            for name, size, left_out in old.read("SELECT stream, size, left_out FROM holds")
        ]
        self._store.write([*counts, *held])
        if old.finished:
            return
        self._copy_positions(old.db, run)
        sql = (
            "INSERT INTO partitions (run, name, stream, lane, leaf, status, midway, error, state) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
        )
        after = 0
        while found := old.read(f"SELECT * FROM partitions WHERE id > ? ORDER BY id LIMIT {PAGE}", after):
            after = found[-1][0]
            # A connector's config was digested in another way. With none, it is taken to be the same.
            rows = [
                (run.number, *row[1:-1], re.sub(r'"config":"[0-9a-f]{64}"', '"config":""', row[-1])) for row in found
            ]
            self._store.write(in_bulk(sql, rows))

    def _copy_journal(self, old: _OldRun, run: Run) -> None:
        """The results that the report or the memory had not heard of yet. Both then catch up as after any crash."""
        balance = msgspec.convert(old.note("ledger", {}), Balance, str_keys=True)
        mark = self._store.facet("folded", Folded) or Folded()
        for lane, _ in old.lanes():
            last = old.read("SELECT coalesce(max(id), 0) FROM journal WHERE lane = ?", lane)[0][0]
            mark.place[lane] = old.folded.get(lane, 0) if old.risks else last
            start = min(balance.place.get(lane, 0), mark.place[lane])

            def statements(lane: int = lane, start: int = start) -> Iterator[Statement]:
                sql = "INSERT INTO journal VALUES (?, ?, 0, ?, ?)"
                yield sql, (lane, start, 0, pack(Entry(0)))
                for number, entry in old.entries(lane, start):
                    results = [_without_output_if_skipped(old.result(each)) for each in entry.results]
                    for result in results if number > mark.place[lane] else ():
                        result.history = self._as_earlier_self(old, result.history or History(), result.content)
                    new = Entry(entry.at, results=results, loaded=entry.loaded)
                    yield sql, (lane, number, int(new.bears_on_trouble), pack(new))

            self._store.write(statements())
        self._store.write([setting("folded", mark), opening_ledger(run, balance)])

    def _as_earlier_self(self, old: _OldRun, history: History, content: bytes) -> History:
        """A keyless row that `--again` sends once more takes its earlier self's place in the output."""
        if not (old.known.again and old.known.has_output and content):
            return history
        for twin in Rows(self._store.db).equal("content", [content], old.ordinal, PAGE):
            if not self._recalls(twin.identity):
                self._remember(twin.identity)
                return replace(history, identity=twin.identity)
        return history

    def _spool_pending(self, old: _OldRun, run: Run, lane: int, ack_level: int) -> None:
        store, marks = self._store, []
        store.write([("UPDATE lanes SET ack_level = ? WHERE lane = ?", (store.next_seqs()[lane], lane))])
        for pending in old.pending(lane, ack_level):
            rows = [row for row in pending if not _is_sent_before(row.history.verdict) or row.history.previous]
            if skipped := len(pending) - len(rows):
                store.write([counting(run.number, pending[0].stream, pending[0].stream, -skipped, 0, skipped)])
            for seq, row in enumerate(rows, store.next_seqs()[lane]):
                if is_touched(row.history.progress):  # the journal says how such a row stands, as it would today
                    marks.append(Mark([seq], row.history.progress, False))
                if row.history.verdict == INTERRUPTED:
                    row.history = replace(row.history, verdict=None)
                row.history = self._as_earlier_self(old, row.history, row.content)
            store.write(statement for alike in alike_rows(rows) for statement in append_block([lane], block_of(alike)))
        if marks:
            owner = store.take() if lane == 0 else OwnedLane(store.db, lane)
            owner.commit(Entry(time.time(), marks))


def _mark_applied(row: Known) -> None:
    row.created_by, row.progress = row.run, Progress(step_count=1, applied=(0,))


def _split(digests: bytes) -> list[bytes]:
    return [digests[at : at + DIGEST_BYTES] for at in range(0, len(digests), DIGEST_BYTES)]


def _is_sent_before(verdict: Verdict | None) -> bool:
    return verdict is not None and verdict.classification == ALREADY_SENT


def _news(results: list[Result]) -> list[Result]:
    return [result for result in results if not _is_sent_before(result.verdict)]


def _without_output_if_skipped(result: Result) -> Result:
    """Format 1 did not say which earlier row a keyless one had been taken for, and that row has the output."""
    return replace(result, output=None) if _is_sent_before(result.verdict) and result.content else result


def _left_open(row: Row) -> Result | None:
    history = replace(row.history, verdict=None)
    if history.progress.doubt_since is not None:
        return result_of(row, INTERRUPTED, 0, history)
    if history.previous:
        why = "--retry was interrupted before it reached this row."
        return result_of(
            row, Verdict(history.previous[0], "interrupted", why), 0 if history.progress.applied else NOT_SENT, history
        )
    return None


def _copying_blocks(old: _OldRun, lane: int, ack_level: int) -> Iterator[Statement]:
    """They keep their sequence numbers, by which a table knows those that it has."""
    yield "UPDATE lanes SET ack_level = ? WHERE lane = ?", (ack_level, lane)
    end = old.read("SELECT next FROM counters WHERE lane = ?", lane)[0][0]
    for block in old.blocks(lane, ack_level):
        yield "UPDATE counters SET next = ? WHERE lane = ?", (block.start, lane)
        yield from append_block([lane], replace(block, start=0))
    yield "UPDATE counters SET next = ? WHERE lane = ?", (end, lane)


def _finish_renames(old: _OldRun) -> None:
    """Format 1 counted a file's rows as delivered before it put the file in place."""
    for staged, target in old.note("publishing", {}).get("renames", {}).items():
        if os.path.exists(staged):
            os.replace(staged, target)
            sync_folder(Path(target).parent)


def label_of(directory: RunDirectory, record: dict[str, Any], store_id: str = "") -> dict[str, Any]:
    """A run.json of format 1 as today's."""
    try:
        memory = Memory(record["job_name"], record["fingerprints"]["hosts"][:16])
    except (KeyError, TypeError) as error:
        raise damaged(directory.label, f"it lacks {error}") from None
    kept = {
        name: record.get(name)
        for name in ("run_id", "state", "created_at", "job_name", "job_file", "home", "halt_reason")
    }
    return {"format_version": schema.VERSION, **kept, "memory": str(memory), "store_id": store_id}


def _clear_leftovers(store: Store, home: Path) -> None:
    migrated = store.facet("migrated", Migrated)
    if migrated is None or not migrated.leftovers:
        return
    for name in migrated.leftovers:
        directory = RunDirectory(resolved(name, home))
        record = directory.read_label() if directory.label.is_file() else {}
        if record.get("format_version") != 1:
            continue
        for file in ("run.db", "run.db-wal", "run.db-shm", "lock"):
            (directory.path / file).unlink(missing_ok=True)
        if record.get("lanes") and os.environ.get("ROWFERRY_DATABASE_URL"):
            from rowferry.state.postgres import Postgres, cluster_address

            with closing(Postgres(cluster_address(), "public")) as db:
                db.run_script(f"DROP SCHEMA IF EXISTS {_schema_of(record['run_id'])} CASCADE")
        directory.write(directory.label, label_of(directory, record, store.id))
    migrated.leftovers = []
    store.write([setting("migrated", migrated)])


# What needs the job


def adopt(job: Job, store: Store, home: Path) -> None:
    _clear_leftovers(store, home)
    migrated, run = store.facet("migrated", Migrated), store.latest_run()
    assert migrated is not None
    statements: list[Statement] = []
    if not migrated.is_adopted:
        migrated.is_adopted = True
        statements += [
            setting("migrated", migrated),
            *_adopting_keys(job, store),
            *proving(map(job.column_id, _columns_with_values(job, store))),
            *_adopting_outputs(job, store, migrated),
        ]
        statements += [statement for plan in job.streams for statement in _renaming_parents(job, plan, store)]
    if run is None or run.job_fingerprint != _NOT_COMPARED:
        statements.append(setting("adopts", None))
    elif _job_fingerprint(job) == migrated.job_fingerprint and migrated.settings_fingerprint in (
        "",
        _settings_fingerprint(job),
    ):
        run.job_fingerprint = job.identity.fingerprint
        statements += [saving(run), setting("adopts", None)]
    store.write(statements)


def _columns_with_values(job: Job, store: Store) -> set[str]:
    """Only the results of requests are on record. Any other column is taken to have had one."""
    outputs, empty = Outputs(store.db), set(job.reply_columns)
    for lines in outputs.lines(outputs.streams()):
        empty -= {name for row in from_json_lines(lines) for name in empty if row.get(name) is not None}
        if not empty:
            break
    return set(job.columns) - empty


def _adopting_keys(job: Job, store: Store) -> Iterator[Statement]:
    """Format 1 kept the keys of all streams in one text, as they were written."""
    keyings = store.facet("keys", list[Keying]) or []
    written = ", ".join(sorted({(plan.leaf.spec.key or "").strip() for plan in job.streams}))
    for keying in keyings:
        plan = job.plan_of(keying.stream)
        keying.key = keying.shown
        if keying.shown == written and plan.leaf.key_expression:
            keying.key, keying.shown = plan.leaf.key_expression.text, str(plan.leaf.spec.key)
        else:
            with suppress(BadExpression):
                keying.key = Scope(None, None).expression(keying.shown).text
    yield setting("keys", keyings)


def _adopting_outputs(job: Job, store: Store, migrated: Migrated) -> Iterator[Statement]:
    output = job.spec.output
    if job.steps or output is None or output.file == "-" or store.latest_run() is None:
        return
    streams = {
        name: is_incremental for name, is_incremental in migrated.streams.items() if name == job.plan_of(name).name
    }
    if job.streams[0].leaf.connector:
        position = read_positions(store.db).get(job.streams[0].name, "{}")
        streams = dict.fromkeys(
            (from_json(job.secrets.reveal(position)).get("value") or {}).get("incremental", ()), True
        )
        yield from (setting(f"connector {name}", True) for name in streams)
    files: dict[str, Written] = {}
    for stream, is_incremental in streams.items():
        target, file = job.target_of(stream), job.folder / os.path.expanduser(job.output_target(stream))
        if output.database:
            yield noting_loaded(Receipt(target, None, b""), 0)  # it has rows whose digests were never kept
        elif file.is_file():
            size, is_replaced = file.stat().st_size, stream in migrated.replaced_files
            written = files.setdefault(
                target, Written(0, [], size, tail_of(file, size), is_incremental and not is_replaced)
            )
            written.streams.append(stream)
            if is_replaced:
                yield setting(f"restart {stream}", Restart(migrated.run))
    yield from (setting(f"file {target}", written) for target, written in files.items())


def _renaming_parents(job: Job, plan: StreamPlan, store: Store) -> Iterator[Statement]:
    """Format 1 knew a parent by whole fields, and had masked any long `env` value in its name."""
    level = len(plan.levels) - (plan.listed is None)
    prefix = plan.name + "/" * level
    if not level:
        return
    lister = plan.levels[-2] if len(plan.levels) > 1 else None

    def renamed(scope: str) -> str:
        text = scope.removeprefix(prefix)
        if not scope.startswith(prefix) or text.startswith("/"):
            return scope
        for label, value in job.secrets.values().items():
            text = text.replace(f"[{label}]", to_json(value).decode()[1:-1])
        try:
            identity = from_json(text)
        except msgspec.DecodeError:
            return scope
        if not (lister and lister.key):
            identity = projected(identity, plan.leaf.parent_identity)
        elif lister.spec.each is not None and isinstance(identity, list) and len(identity) == 2:
            identity = [projected(identity[0], lister.parent_identity), identity[1]]
        return job.secrets.conceal_links(scope_of(plan.name, identity, level))

    positions: dict[str, str] = {}
    for scope, position in read_positions(store.db).items():
        if scope.startswith(prefix):
            positions[renamed(scope)] = _further(positions.get(renamed(scope)), position)
            yield "DELETE FROM positions WHERE scope = ?", (scope,)
    yield "INSERT INTO positions VALUES (?, ?)", list(positions.items())
    for (scope,) in store.db.read("SELECT DISTINCT scope FROM seen"):
        label, own = re.fullmatch(r"(run \d+ )?(.*)", scope, re.S).groups("")  # type: ignore[union-attr]
        yield "UPDATE seen SET scope = ? WHERE scope = ?", (label + renamed(own), scope)
    yield from _renaming_partitions(store, plan.name, renamed)


def _renaming_partitions(store: Store, stream: str, renamed: Callable[[str], str]) -> Iterator[Statement]:
    names = set()
    sql = "SELECT id, name, state FROM partitions WHERE stream = ? AND leaf = 1 ORDER BY status <> 'done', id"
    for number, name, state in store.db.read(sql, (stream,)):
        has_window = not name.endswith(("}", "]", '"')) and " " in name
        scope, window = name.rsplit(" ", 1) if has_window else (name, "")
        new = renamed(scope) + (f" {window}" if has_window else "")
        if new in names:  # two parents of format 1 are one now
            yield "DELETE FROM partitions WHERE id = ?", (number,)
        elif new != name:
            state = state.replace(
                f'"scope":{to_json(scope).decode()}', f'"scope":{to_json(renamed(scope)).decode()}', 1
            )
            yield "DELETE FROM partitions WHERE name = ? AND id <> ?", (new, number)
            yield "UPDATE partitions SET name = ?, state = ? WHERE id = ?", (new, state, number)
            yield "UPDATE seen SET owner = ? WHERE owner = ?", (new, name)
        names.add(new)


def _further(one: str | None, other: str) -> str:
    """Of two positions of what is now one parent."""
    if one is None:
        return other
    with suppress(msgspec.DecodeError, ReadError, TypeError, KeyError):
        first, second = from_json(one), from_json(other)
        if first.get("kind") == "window":
            spans = Ranges(map(tuple, [*first.get("finished", ()), *second.get("finished", ())]))
            return to_json(first | {"finished": list(spans)}).decode()
        if "value" not in second or ("value" in first and rank(first["value"]) > rank(second["value"])):
            return one
    return other


# Format 1's digests. They must stay exactly as they are.

_CREDENTIAL_NAME = re.compile(
    r"authorization|cookie|secret|passw|signature|credential|api[-_]?key|(^|[-_])(auth|key|pwd|sig)$|token$", re.I
)
_NOT_CREDENTIAL = re.compile(r"idempoten|page|next|continu|sort|partition|sync", re.I)
_MAY_BE_SECRET = re.compile(
    r"(^|_)(tok|token|key|pass|pw|auth|creds?|\w*hook|sig|session|jwt|bearer|pat)\d*(_|$)", re.I
)
_LONG = 8


def _names_credential(name: str) -> bool:
    return bool(_CREDENTIAL_NAME.search(name)) and not _NOT_CREDENTIAL.search(name)


def _is_credential(place: tuple[str | int, ...]) -> bool:
    return _names_credential(next((part for part in reversed(place) if isinstance(part, str)), ""))


def _digest(value: Any) -> str:
    return hashlib.sha256(to_sorted_json(value)).hexdigest()


def _secrets(job: Job, with_env: bool) -> Secrets:
    """What format 1 masked before it digested, under the labels that it gave them."""
    secrets = Secrets()
    env = {f"env.{name}": value for name, value in job.env.used.items() if len(value) >= _LONG}
    found = dict(env) if with_env else {}
    levels = [level for plan in job.streams for level in plan.levels]
    databases = [level.database for level in levels if level.database]
    addresses = {"input.database": databases[-1]} if databases else {}
    for request in [*(level.request for level in levels if level.request), *job.steps]:
        addresses[request.label] = request.url.prefix
        query = request.spec.query if isinstance(request.spec.query, dict) else {}
        for name, value in (dict(re.findall(r"[?&]([^=&]+)=([^&]+)", request.url.prefix)) | query).items():
            if _names_credential(name) and isinstance(value, str) and "{{" not in value and len(value) >= _LONG:
                found.setdefault(name, value)
    for label, address in addresses.items():
        if (password := PASSWORD_IN_URL.search(address)) and (with_env or len(password[1]) >= _LONG):
            found[f"{label} password"] = unquote(password[1])
    for label, value in found.items():
        if with_env or value not in env.values():
            secrets.add(label, value)
    return secrets


def _what_is_sent(request: spec.Request) -> dict[str, Any]:
    fields = asdict(request)
    sent = {name: fields[name] for name in ("url", "method", "query", "form", "ndjson", "body", "when", "name")}
    headers = {name.lower(): value for name, value in request.headers.items() if not _names_credential(name)}
    return {**sent, "json": request.given("json") and request.json, "headers": headers, "key": request.idempotency_key}


def _what_is_read(source: Any) -> Any:
    if not isinstance(source, spec.Input):
        return source
    fields = {name: value for name, value in asdict(source).items() if value is not None and name != "file"}
    if connector := source.airbyte:
        plain = [leaf for leaf in leaves(connector.config) if not (isinstance(leaf[1], str) or _is_credential(leaf[0]))]
        fields["airbyte"] = [connector.streams, connector.manifest, connector.full_refresh, sorted(plain, key=str)]
    streams = {name: _what_is_read(stream) for name, stream in (source.streams or {}).items()}
    return fields | {
        "http": source.http and _what_is_sent(source.http),
        "each": _what_is_read(source.each),
        "streams": streams,
    }


def _job_fingerprint(job: Job) -> str:
    batch, output = job.spec.batch, job.spec.output
    described = {
        "input": _what_is_read(job.spec.input),
        "requests": [_what_is_sent(request) for request in job.spec.requests],
        "item": batch and batch.given("item") and batch.item,
        "output": output and [output.columns, output.keep_input, output.table, bool(output.file)],
    }
    text = to_sorted_json(described).decode()
    settings = {name: value for name, value in job.env.used.items() if len(value) < _LONG and name in text}
    return _digest([_secrets(job, with_env=False).mask(text), settings])


def _settings_fingerprint(job: Job) -> str:
    parts: list[Any] = [job.spec.batch and job.spec.batch.item]
    for request in job.spec.requests:
        address, _, query = request.url.partition("?")
        parts.append(_what_is_sent(request) | {"headers": None, "url": [address, dict(parse_qsl(query))]})
    text = " ".join(str(value) for place, value in leaves(parts) if not _is_credential(place))
    names = [name for name in re.findall(r"\w+", text) if not (_names_credential(name) or _MAY_BE_SECRET.search(name))]
    return _digest({name: value for name in names if len(value := job.env.used.get(name, "")) >= _LONG})


def request_digester(job: Job, store: Store) -> Callable[[Names], bytes]:
    """Gives a keyed row's digest as format 1 made it."""
    migrated, settings = store.facet("migrated", Migrated) or Migrated(), _settings_fingerprint(job)
    salt = b"" if migrated.first_settings in ("", settings) else settings.encode()
    describer = _Describer(job)
    parts = [describer.item(job.item)] if job.item else list(map(describer.step, job.steps))
    return lambda names: xxh3_128_digest(b"\0".join([describe(names) for describe in parts]) + salt)


class _Describer:
    def __init__(self, job: Job) -> None:
        self._job, self._secrets = job, _secrets(job, with_env=True)
        self._later = {*REPLY_NAMES, *job.step_names, "token"}

    def item(self, item: Callable[[Names], Any]) -> Callable[[Names], bytes]:
        fixed = self._masked(to_json([_what_is_sent(step.spec) for step in self._job.steps]))
        hide = self._hider(self._job.spec.batch)
        return lambda names: hide(to_json(item(names))) + fixed

    def step(self, step: RequestPlan) -> Callable[[Names], bytes]:
        when = None if step.when_uses & self._later else step.when
        describe = self._outline(step) if step.uses & self._later or not step.url.prefix else self._request(step)
        return lambda names: describe(names) if when is None or when(names) else b""

    def _request(self, step: RequestPlan) -> Callable[[Names], bytes]:
        given = step.spec
        headers = {name.lower(): value for name, value in given.headers.items() if not _names_credential(name)}
        hide = self._hider([given.url, given.query, given.json, given.form, given.ndjson, given.body])
        hide_headers = self._hider(headers)

        def describe(names: Names) -> bytes:
            request = step.build(names)
            described = hide(f"{request.method} {request.url}\n".encode() + (request.body or b""))
            return described + (hide_headers(to_json(list(map(request.headers.get, headers)))) if headers else b"")

        return describe

    def _outline(self, step: RequestPlan) -> Callable[[Names], bytes]:
        fixed = self._masked(to_json(_what_is_sent(step.spec)))

        def describe(names: Names) -> bytes:
            values: list[Any] = []
            for leaf in (leaf for leaf in step.compiler.leaves if leaf.names):
                if leaf.names & self._later:
                    values.append(
                        [
                            names["row"].get(field) if field else names["row"]
                            for name, field in leaf.fields
                            if name == "row"
                        ]
                    )
                else:
                    value = leaf.evaluate(names)
                    values.append(None if isinstance(value, Missing) else value)
            return fixed + self._masked(to_json(values))

        return describe

    def _masked(self, content: bytes) -> bytes:
        return self._secrets.mask(content.decode()).encode()

    def _hider(self, source: Any) -> Callable[[bytes], bytes]:
        text = repr(source)
        return self._masked if "env" in text or self._secrets.mask(text) != text else lambda content: content
