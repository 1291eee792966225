"""`NAME=` in a .env file is empty text, wherever that can be meant."""

import pytest


def run(work, value, env=None, **output):
    work.write(".env", "NOTE=\nAPI_TOKEN=\n")
    work.write("a.csv", "id\n1\n")
    work.job({"input": {"file": "a.csv"}, "output": output or {"file": "out.jsonl", "columns": {"v": value}}})
    return work.run("run", "job.yaml", env=env)


@pytest.mark.parametrize(
    ("value", "written"),
    [("{{ env.NOTE }}", ""), ("a{{ env.NOTE | upper }}", "a"), ("{{ env.NOTE | default('d') }}", "d")],
)
def test_an_empty_line_is_empty_text(work, value, written):
    assert run(work, value).code == 0
    assert work.jsonl("out.jsonl") == [{"v": written}]


@pytest.mark.parametrize("name", ["API_TOKEN", "EXPORTED"])
def test_an_empty_credential_or_process_variable_is_unset(work, name):
    assert f"env.{name} is not set" in run(work, f"{{{{ env.{name} }}}}", {"EXPORTED": ""}).err


def test_an_address_cannot_be_empty(work):
    assert "env.NOTE is empty" in run(work, None, database="{{ env.NOTE }}", table="t").err
