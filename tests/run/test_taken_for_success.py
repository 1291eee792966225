"""Keys, columns and outputs with which a run would say "Done" and have lost rows."""

import pytest
from feeds import OUTPUTS, landed, run, sql
from sending import counts, prepare, sent


@pytest.mark.parametrize(("name", "code"), [("mail", 2), ("email", 0)])
def test_a_column_must_be_in_some_row_of_a_json_file(work, name, code):
    work.write("in.jsonl", '{"id": 1}\n{"id": 2, "email": "a@example.com"}\n')
    columns = {"id": "{{ row.id }}", "email": f"{{{{ row.{name} }}}}"}
    work.job({"input": {"file": "in.jsonl"}, "output": {"file": "out.jsonl", "columns": columns}})
    run(work, code=code)
    assert (work.path / "out.jsonl").exists() == (not code)


@pytest.mark.parametrize("key", ["'id'", "env.HOME", "stream"])
def test_a_key_must_read_the_row(work, key):
    work.write("in.csv", "id\n1\n2\n")
    work.job({"input": {"file": "in.csv", "key": key}, "output": OUTPUTS["table"]})
    assert "input.key" in run(work, code=2).err


def test_a_key_that_a_file_has_twice_counts_as_replaced_in_a_table(work):
    work.write("in.csv", "id,name\n1,old\n2,other\n1,new\n")
    work.job({"input": {"file": "in.csv", "key": "row.id"}, "output": OUTPUTS["table"]})
    assert "1 replaced" in run(work).err
    assert counts(work) == {"succeeded": 2, "replaced": 1}
    assert sql(work.path / "out.db", "SELECT name FROM items ORDER BY id") == [("new",), ("other",)]


def test_a_query_s_second_row_with_one_key_is_not_dropped_in_silence(work, api):
    sql(work.path / "in.db", "CREATE TABLE t AS SELECT 1 AS id, 'a' AS name UNION SELECT 1, 'b' UNION SELECT 2, 'c'")
    read = {"database": "sqlite:///in.db", "query": "SELECT * FROM t ORDER BY name", "key": "row.id"}
    prepare(work, api.url, None, {"json": "{{ row }}"}, input=read)
    run(work, code=1)
    assert counts(work) == {"succeeded": 2, "failed": 1} and sent(api) == [1, 2]


def test_an_output_that_cannot_be_replaced_halts_until_it_can(work, api):
    def blocking(request):
        (work.path / "out.jsonl" / "in the way").mkdir(parents=True, exist_ok=True)
        return 200, [{"id": 1}, {"id": 2}]

    api.handler = blocking
    work.job({"input": {"http": {"url": api.url}}, "output": OUTPUTS["file"]})
    assert "Done" not in run(work, code=3).err
    (work.path / "out.jsonl" / "in the way").rmdir()
    (work.path / "out.jsonl").rmdir()
    run(work, "resume")
    assert landed(work) == [1, 2] and len(api.requests) == 1
