import re
import signal
import socket

import pytest
from harness import free_port, wait_for


@pytest.fixture
def temp(work):
    (folder := work.path / "temp").mkdir()
    return folder


def test_the_demo_tells_the_whole_story_and_leaves_nothing(work, temp):
    done = work.run("demo", env={"TMPDIR": str(temp), "http_proxy": f"http://127.0.0.1:{free_port()}"})
    assert done.code == 0, done.out + done.err
    story = ["$ rowferry run job.yaml", "Stopped.", "$ rowferry resume", "Killed", "$ rowferry resume", "Done"]
    assert re.search(".*".join(map(re.escape, [*story, "none was stored twice"])), done.out, re.DOTALL), done.out
    table = re.findall(r"^(\w+) +([\d,]+) +([\d,]+)$", done.out.replace(",", ""), re.MULTILINE)
    said, stored = ({line[0]: int(line[column]) for line in table} for column in (1, 2))
    assert sum(said.values()) == 2000
    assert said["succeeded"] == stored["succeeded"]
    assert (said["failed"], stored["failed"]) == (3, 0)
    assert 1 <= stored["unknown"] <= said["unknown"]
    assert list(work.path.rglob("*")) == [temp]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_demo_cleans_up(work, temp, number):
    process = work.start("demo", env={"TMPDIR": str(temp)})
    wait_for(lambda: list(temp.glob("*/.rowferry/latest")))
    process.signal(number)
    done = process.finish()
    assert done.code == 128 + number
    assert not list(temp.iterdir())
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(re.search(r"127.0.0.1:(\d+)", done.out)[1])))
