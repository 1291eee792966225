"""The promises hold through hundreds of lives, and the witness notices when they are made not to."""

from collections import Counter

import pytest
from simulation.trial import scratch_folder
from simulation.world import Broken

from life.story import Life
from rowferry.run import accounts, edits, memories, send_screen

QUESTIONS = ["the recipient", "the name", "the position", "the key", "twins"]


@pytest.fixture(scope="module")
def folder():
    with scratch_folder() as path:
        yield path


@pytest.mark.parametrize("first", [0, 200])
def test_no_row_is_lost_or_doubled(folder, first):
    happened = sum((Life(seed, folder).play().happened for seed in range(first, first + 200)), Counter())
    assert all(happened[name] for name in ["kills", "corrected", *(f"asked about {each}" for each in QUESTIONS)])


@pytest.mark.parametrize(
    "seed",
    [352, 422, 492, 696, 1090, 1131, 1218, 2384, 3190, 3568, 4321, 4569, 5167, 9581, 11421, 13831, 15342, 21072, 23460],
)
def test_a_rare_life(folder, seed):
    assert Life(seed, folder).play().happened["commands"]


@pytest.mark.parametrize(
    ("owner", "name", "planted", "symptom"),
    [
        (memories.Finder, "relative", lambda finder: None, "created twice"),
        (send_screen, "decide", lambda *_: send_screen.SEND, "created twice"),
        (accounts.Account, "is_in_doubt", False, "missing"),
        (edits.Edits, "_check_source", lambda *_: None, "missing"),
        (edits.Edits, "_check_target", lambda *_: None, "missing"),
        (accounts.Account, "accepting", lambda *_, **__: [edits.setting("accounts", [])], "an unchanged job is asked"),
    ],
)
def test_a_planted_fault_is_caught(folder, monkeypatch, owner, name, planted, symptom):
    def fault_of(seed):
        try:
            Life(seed, folder).play()
        except Broken as error:
            return str(error)
        return ""

    monkeypatch.setattr(owner, name, planted)
    assert any(fault_of(seed).startswith(symptom) for seed in range(400))
