"""The promises hold through thousands of simulated runs, and the simulation notices when they are made not to."""

from itertools import islice

import pytest
from msgspec.structs import replace

from rowferry.engine.recorder import Recorder
from rowferry.state.lane import OwnedLane
from rowferry.state.partitions import StoredPartitions
from simulation.trial import Trial, scratch_folder, sweep
from simulation.world import Broken


@pytest.fixture(scope="module")
def folder():
    with scratch_folder() as path:
        yield path


@pytest.mark.parametrize("first", range(0, 1400, 350))
def test_the_promises_hold(folder, first):
    struck = {c.mishap for seed in range(first, first + 350) for c in Trial(seed, folder).play().struck}
    assert struck == {"crash", "stop", "force", "full disk", "takeover"}


@pytest.mark.parametrize("seed", [0, 1, 2, 4, 5, 6])
def test_the_promises_hold_with_a_crash_at_every_step(folder, seed):
    assert len([trial.play() for trial in sweep(seed, folder)]) > 5


def test_a_seed_tells_the_same_story_every_time(folder):
    first, second = ([Trial(seed, folder).play().story() for seed in range(20)] for _ in range(2))
    assert first == second and len(set(first)) == 20


def no_intent(monkeypatch):
    commit = OwnedLane.commit

    def without_intents(lane, entry, *also):
        commit(lane, replace(entry, intents=[], marks=[mark for mark in entry.marks if not mark.open]), *also)

    monkeypatch.setattr(OwnedLane, "commit", without_intents)


def position_before_rows(monkeypatch):
    append = StoredPartitions.append

    def position_first(store, partition, blocks, held):
        if not held:
            store.advance(partition)
            store.commit()
        append(store, partition, blocks, held)

    monkeypatch.setattr(StoredPartitions, "append", position_first)


def no_fence(monkeypatch):
    monkeypatch.setattr(OwnedLane, "write", lambda lane, *what: lane._db.write(*what))


def intents_far_ahead(monkeypatch):
    monkeypatch.setattr(Recorder, "_units_ahead", lambda recorder: 0 if recorder._closed else 100)


@pytest.mark.parametrize(
    ("plant", "mishap", "symptom"),
    [
        (no_intent, "crash", "applied twice"),
        (position_before_rows, "crash", "lost"),
        (no_fence, "takeover", "applied twice"),
        (intents_far_ahead, "crash", "too many unknown"),
    ],
)
def test_a_planted_fault_is_caught_and_its_seed_replays_it(folder, plant, mishap, symptom):
    def fault_of(seed):
        try:
            Trial(seed, folder).play()
        except Broken as error:
            return str(error)
        return ""

    seeds = (seed for seed in range(5000) if {c.mishap for c in Trial(seed, folder).commands} == {mishap})
    with pytest.MonkeyPatch.context() as monkeypatch:
        plant(monkeypatch)
        seed = next((seed for seed in islice(seeds, 300) if fault_of(seed).startswith(symptom)), None)
        assert seed is not None, "it went unnoticed"
        assert fault_of(seed).startswith(symptom)
    assert not fault_of(seed)
