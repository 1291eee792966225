"""The contract of both stores, under the real window: the ack level, checkpoints, the epoch, and partitions."""

import asyncio
import threading
import time
from contextlib import closing
from importlib import import_module

import pytest

from rowferry.core.cursor import Position
from rowferry.core.errors import Halt, StaleOwner
from rowferry.core.protocols import Clock, Meter, Stop
from rowferry.core.reading import Partition
from rowferry.core.retry import UNSAFE
from rowferry.core.rows import Block, Entry, Result, result_of
from rowferry.core.secrets import Secrets
from rowferry.engine import checkpoint, window
from rowferry.state.home import FolderHome, Memory
from rowferry.state.lane import append_block
from rowferry.state.partitions import StoredPartitions
from rowferry.state.reading import Reading
from rowferry.state.runs import Answers, Run
from rowferry.state.store import Store

BLOCK = Block(stream="rows", size=10, lines=b"{}\n" * 10)
RUN = Run(
    number=1, id="1", created_at=0, directory="", answers=Answers(), job_fingerprint="", input_fingerprint="", risks=[]
)


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.xdist_group("postgres"))])
def store(request, tmp_path, monkeypatch):
    """Five blocks of ten rows, and no checkpoint but those that a test brings about."""
    monkeypatch.setattr(window, "CHECKPOINT_SECONDS", 1e9)
    if request.param == "sqlite":
        home, memory = FolderHome(tmp_path), Memory("job", "0" * 16)
        home.create(memory, [])
        db = home.open(memory)
    else:
        postgres = import_module("rowferry.state.postgres")
        db = postgres.Postgres.create_store(postgres.Address(request.getfixturevalue("postgres_url"), "the test"))
    with closing(db):
        db.write(statement for _ in range(5) for statement in append_block([0], BLOCK))
        yield Store(db)


class Owner:
    """Takes the lane and delivers from it, up to the row `last`. The row `stuck` waits until the stop."""

    batch_size, risks, keeps_order = 1, [UNSAFE], False

    def __init__(self, store, last=None, stuck=None):
        self.lane, self.stop, self.last, self.stuck = store.take(), Stop(), last, stuck
        self.sent, self.loaded, self.warnings = [], [], []
        self.after_sending = lambda seq: None
        blocks = self.lane.blocks

        def counted(start):
            for block in blocks(start):
                self.loaded.append(block.start)
                yield block

        self.lane.blocks = counted

    def run(self):
        async def work():
            clock = Clock(time.monotonic, time.time)
            parts = {"stop": self.stop, "clock": clock, "meter": Meter(), "warn": self.warnings.append}
            await window.Window(self.lane, self, concurrency=1 + bool(self.stuck), more_coming=bool, **parts).run()

        asyncio.run(work())
        return self

    async def deliver(self, unit, journal):
        (row,) = unit.rows
        if row.seq == self.stuck:
            await asyncio.Event().wait()
        await journal.intend(unit)
        self.sent.append(row.seq)
        self.after_sending(row.seq)
        journal.finish([Result(row.seq, row.number, 200, b"")])
        if row.seq == self.last:
            self.stop.request()

    def unsent(self, rows):
        return [result_of(row, row.history.verdict, 0, row.history) for row in rows]

    def pause_left(self):
        return 0


def spool(store):
    return [block.start for block in store.views()[0].blocks(0)]


def saved_level(store):
    return store.views()[0].ack_level


def refuse(level):
    raise Halt("the store refuses")


def test_after_a_stop_the_next_owner_reloads_no_acked_block(store):
    Owner(store, last=35).run()
    assert (spool(store), saved_level(store)) == ([31, 41], 1)  # the delete alone, with no state write
    following = Owner(store).run()
    assert (following.loaded, following.sent) == ([31, 41], list(range(36, 51)))
    assert spool(store) == []


def test_without_the_final_checkpoint_it_would(store, monkeypatch):
    monkeypatch.setattr(window, "final_checkpoint", lambda *args: asyncio.sleep(0))
    Owner(store, last=35).run()
    following = Owner(store).run()
    assert (following.loaded, following.sent) == ([1, 11, 21, 31, 41], list(range(36, 51)))


def test_the_next_owner_compacts_the_emptied_range_at_its_first_checkpoint(store, monkeypatch):
    Owner(store, last=35).run()
    monkeypatch.setattr(window, "CHECKPOINT_SECONDS", 0)
    following = Owner(store, stuck=36)
    save = following.lane.save_ack_level
    following.lane.save_ack_level = lambda level: (save(level), following.stop.request())
    following.run()
    assert (spool(store), saved_level(store)) == ([31, 41], 31)


def test_acks_above_a_gap_stay(store):
    Owner(store, last=45, stuck=15).run()
    assert spool(store) == [11, 21, 31, 41]
    assert Owner(store).run().sent == [15, 46, 47, 48, 49, 50]


@pytest.mark.parametrize("hangs", [False, True])
def test_a_final_delete_that_fails_or_hangs_loses_nothing(store, monkeypatch, hangs):
    released = threading.Event()
    first = Owner(store, last=35)
    first.lane.delete_below = (lambda level: released.wait(60)) if hangs else refuse
    monkeypatch.setattr(checkpoint, "FINAL_SECONDS", 0.01 if hangs else 60)
    first.run()
    released.set()
    (warning,) = first.warnings
    assert ("took more than" if hangs else "the store refuses") in warning
    assert first.sent + Owner(store).run().sent == list(range(1, 51))
    assert spool(store) == []


@pytest.mark.parametrize("failing", ["delete_below", "save_ack_level"])
def test_a_checkpoint_cut_short_leaks_no_block(store, failing):
    lane = store.take()
    lane.commit(Entry(0, results=[Result(seq, seq, 200, b"") for seq in range(1, 21)]))
    setattr(lane, failing, refuse)
    with pytest.raises(Halt):
        checkpoint.checkpoint(lane, 21)
    assert saved_level(store) == 1
    assert Owner(store).run().sent == list(range(21, 51))
    assert spool(store) == []


def test_numbers_are_never_reused(store):
    Owner(store).run()
    store.db.write(append_block([0], BLOCK))
    assert Owner(store).run().sent == list(range(51, 61))


def test_a_stale_owner_cannot_write(store):
    stale = store.take()
    current = store.take()
    for write in (
        lambda: stale.commit(Entry(0, intents=[[1]])),
        lambda: stale.save_ack_level(11),
        lambda: stale.complete(11, Entry(0)),
        lambda: store.take(epoch=stale.epoch),
        lambda: store.take(epoch=current.epoch),
    ):
        with pytest.raises(StaleOwner):
            write()
    assert (len(spool(store)), saved_level(store), store.journal_end()) == (5, 1, {})


def test_an_owner_that_loses_its_lane_sends_nothing_more(store):
    first = Owner(store)
    first.after_sending = lambda seq: seq == 5 and store.take()
    with pytest.raises(StaleOwner):
        first.run()
    assert first.sent + Owner(store).run().sent == list(range(1, 51))
    assert [result.seq for _, entry in store.entries({}) for result in entry.results if result.verdict] == [5]


def test_a_write_is_all_or_nothing(store):
    stale, _ = store.take(), store.take()
    with pytest.raises(StaleOwner):
        store.db.write([*append_block([0], BLOCK), stale._fence])
    assert len(spool(store)) == 5


def test_held_rows_are_not_delivered_until_their_token_is_stored(store):
    partitions, partition = (
        StoredPartitions(store.db, store.take(), RUN, Secrets()),
        Partition(stream="rows", level=0, scope="rows"),
    )
    partitions.add([partition, partition], leaves=True)
    for token in ("é%?'", None):
        partitions.append(partition, [BLOCK], held=True)
        partitions.commit()
        assert len(spool(store)) == (5 if token else 6)
        if token:
            partition.token = token
            partitions.advance(partition)
    partitions.discard_held()
    assert (spool(store)[5:], Reading(store.db, RUN).totals().records, partitions.waiting(True, 9)) == (
        [51],
        10,
        [partition],
    )


def test_a_position_commits_with_its_rows(store):
    partitions, partition = (
        StoredPartitions(store.db, store.take(), RUN, Secrets()),
        Partition(stream="rows", level=0, scope="rows"),
    )
    partitions.append(partition, [BLOCK], held=False)
    partitions.set_position("rows", Position("2024"))
    following = StoredPartitions(store.db, store.take(), RUN, Secrets())
    with pytest.raises(StaleOwner):
        partitions.commit()
    assert (len(spool(store)), following.position("rows")) == (5, Position())
