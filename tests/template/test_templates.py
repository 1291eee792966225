"""Values in a job: columns, literals, templates and conversions, and how each is encoded on the wire."""

import base64
import json
from decimal import Decimal
from pathlib import Path
from urllib.parse import parse_qsl, quote, quote_plus, unquote, urlsplit

import pytest
from harness import loads
from hypothesis import given, settings
from hypothesis import strategies as st

import rowferry
from rowferry.core.errors import RowError
from rowferry.job.job import Job

HOST = "https://api.example.test"
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
texts = st.text(st.sampled_from("\"'\\/?#&=+% .{}[]\n\0\1é😀a") | st.characters(codec="utf-8"), max_size=12)


def compiled(env=None, **request):
    return Job.from_data({"request": {"url": HOST, **request}}, "job", Path(), env)


def build(row, env=None, **request):
    return compiled(env, **request).steps[0].build({"row": row, "row_number": 3, "now": 100, "stream": "s"})


def value(expression, x=None):
    """The JSON of the expression, where `x` is a cell."""
    return build({"x": x}, json="{{ " + expression.replace("X", "row.x") + " }}").body.decode()


@pytest.mark.parametrize(
    ("expression", "cell", "expected"),
    [
        ("X", "00420", '"00420"'),
        ("X | int", "42", "42"),
        ("X | int", " -7 ", "-7"),
        ("X | int", "5.0", "5"),
        ("X | int", "9007199254740993", "9007199254740993"),
        ("X | int", "1,234,567", "1234567"),
        ("X | int(decimal=',')", "1.234", "1234"),
        ("X | int", None, "null"),
        ("X | number", "12345678901234567.89", "12345678901234567.89"),
        ("X | number", "1.50", "1.50"),
        ("X | number", "0.0000001", "0.0000001"),
        ("X | number", "1,5", "1.5"),
        ("X | number", "1.234,50", "1234.50"),
        ("X | number", "1 234.5", "1234.5"),
        ("X | number", ".5", "0.5"),
        ("X | number(decimal='.')", "1,234", "1234"),
        ("X | number * 100", "19.99", "1999"),
        ("X | number + 0.2", "0.1", "0.3"),
        ("X | number / 4", "1", "0.25"),
        ("X | number | round(2)", "2.675", "2.68"),
        ("X | number | round", "2.5", "3"),
        ("X | float", "0.1", "0.1"),
        ("X | bool", "false", "false"),
        ("X | bool", " TRUE", "true"),
        ("X | bool", 0, "false"),
        ("X | date('%d/%m/%Y')", "03/04/2026", '"2026-04-03"'),
        ("X | date('%m/%d/%Y %H:%M')", "03/04/2026 09:30", '"2026-03-04T09:30:00"'),
        ("X | date('%d/%m/%Y')", "2026-04-03", '"2026-04-03"'),
        ("X | date", "3 April 2026", '"2026-04-03"'),
        ("X | date", "2026-04-03 10:00:00+02:00", '"2026-04-03T10:00:00+02:00"'),
        ("X | epoch", "1970-01-02T01:00:00+01:00", "86400"),
        ("X | date('%d.%m.%Y') | epoch", "02.01.1970", "86400"),
        ("X | strftime('%d/%m/%Y')", 86400, '"02/01/1970"'),
        ("X | split", "a, b,,c", '["a","b","c"]'),
        ("X | split(';') | map('int')", "1;2", "[1,2]"),
        ("X | split", "", "[]"),
        ("X | from_json", '{"a": [1.10]}', '{"a":[1.10]}'),
        ("X | md5", "a", '"0cc175b9c0f1b6a831c399e269772661"'),
        ("(X | sha256)[:16]", "a", '"ca978112ca1bbdca"'),
        ("X | trim | lower", " Ab ", '"ab"'),
        ("X.split('@')[1]", "a@b", '"b"'),
        ("X ~ '-' ~ row_number ~ '-' ~ now", True, '"true-3-100"'),
        ("X.items", {"items": [1]}, "[1]"),
        ("X.a.b.c | default('none')", {}, '"none"'),
        ("{'value': X, 'b': omit}", "v", '{"value":"v"}'),
        ("X or null", "", "null"),
        ("'%.2f' | format(X | number)", "12345678901234567.89", '"12345678901234567.89"'),
        ("'%.2f' % (X | number)", "2.675", '"2.68"'),
        ("'%(a).1f%% %(b)s' | format(a=X, b='x')", "0.25", '"0.3% x"'),
        ("'%.*f' % (2, X | number)", "1.005", '"1.01"'),
        ("'%.1f|%05d' % (X | int, 7.0)", "12345678901234567891", '"12345678901234567891.0|00007"'),
        ("'%.2e %.3g' % (X, X)", "2.675", '"2.68e+00 2.68"'),
        ("'{:.1f} {a:x}'.format(X | int, a=255)", "12345678901234567891", '"12345678901234567891.0 ff"'),
        ("'{a:,.0f}'.format_map(X)", {"a": 12345678901234567891}, '"12,345,678,901,234,567,891"'),
        ("X | filesizeformat", "1150", '"1.2 kB"'),
        ("X | split | map('number') | sum", f"{10**30},0.1", f"{10**30}.1"),
        ("[X | abs, -(X | number)]", f"-{10**30}.1", f"[{10**30}.1,{10**30}.1]"),
        ("[X | number // 2, X | number % 2]", "-7", "[-4,1]"),
        ("[X | number // 2, X | number % 2]", "-7.0", "[-4,1]"),
        ("[X | number // -2, X | number % -2]", "7.5", "[-4,-0.5]"),
        ("[X | number // 2, X | number % 2]", "-8.0", "[-4,0]"),
        ("X | number", "12,34,567.5", "1234567.5"),
        ("X | date", "2024-03-10 14:00:00.123456789 +0100", '"2024-03-10T14:00:00.123456789+01:00"'),
        ("X | date", "Sun, 10 Mar 2024 14:00:00 PST", '"2024-03-10T14:00:00-08:00"'),
        ("X | date('%Y%m%d') | epoch", 20240310, "1710028800"),
        ("X | epoch", "1710028800.9999999", "1710028800"),
        ("(X | int // 1000) | strftime('%Y-%m-%d')", "1710028800000", '"2024-03-10"'),
        ("X | strftime('%s %%s')", "2024-03-10T01:00:00+01:00", '"1710028800 %s"'),
    ],
)
def test_expressions(expression, cell, expected):
    assert value(expression, cell) == expected


@pytest.mark.parametrize(
    ("expression", "cell", "why"),
    [
        ("X | int", "12abc", "'12abc' is not a number"),
        ("X | int", "1.5", "not a whole number"),
        ("X | int", "", "empty value"),
        ("X | int", "1.234", "decimal="),
        ("X | int", "1.23457E+15", "spreadsheet"),
        ("X | int", "1_000", "not a number"),
        ("X | int", True, "not a number"),
        ("X | number", "1,234", "decimal="),
        ("X | number", "NaN", "not a number"),
        ("X | number", "1,2,3", "not a number"),
        ("X | number", "9" * 5000, "200 digits"),
        ("X | number / 0", "1", "impossible"),
        ("X | number ** 99999999", "9", "too large"),
        ("X * 100", "19.99", "Convert it first"),
        ("X | bool", "maybe", "true or false"),
        ("X | date", "03/04/2026", "Give its format"),
        ("X | date", "45361", "count of days"),
        ("X | date('%d/%m/%Y')", "31/02/2026", "%d/%m/%Y"),
        ("X | from_json", "{a}", "not JSON"),
        ("'%d' | format(X | number)", "2.9", "not a whole number"),
        ("'%.17g' | format(X)", "0.1", "15 digits"),
        ("'%f %f' | format(X)", "1", "more fields"),
        ("X | number", "10.20.300", "not a number"),
        ("X | number", "123,45,678", "not a number"),
        ("X | abs", "a", "'a' is not a number"),
        ("X | sum", ["1"], "convert the value first"),
        *(("X | strftime('%Y')", cell, "Give its format") for cell in ("20240310", 20240310, "45361", 45361)),
        *(("X | epoch", cell, "Give its format") for cell in ("20240310", 20240310, "2024", "240310")),
        *(("X | epoch", cell, "milliseconds") for cell in ("1710000000000", 1710000000000)),
        ("X | date", "Sun, 10 Mar 2024 14:00:00 CET", "Give its format"),
        ("X | epoch", "2024-03-10+01:00", "Give its format"),
        ("X.a", {}, "there is no 'a'"),
        ("X.__class__", "a", "there is no '__class__'"),
        ("X.pop('a')", {"a": 1}, "`pop` cannot be used"),
        ("X.split(',')", 5, "`split` cannot be used"),
    ],
)
def test_what_is_not_certain_is_the_rows_error(expression, cell, why):
    with pytest.raises(RowError, match=f"request.json: .*({why})"):
        value(expression, cell)


@pytest.mark.parametrize("pattern", ["%f", "%8.2f", "%-8.1f|", "%+08.2f", "% .0f", "%0.3f", "%10.2E", "%g", "%5s %%"])
@pytest.mark.parametrize("cell", ["0", "-3", "1234.5678", "-0.001"])
def test_a_format_is_laid_out_as_in_python(pattern, cell):
    assert loads(value(f"'{pattern}' | format(X | number)", cell)) == pattern % Decimal(cell)


def test_time_counted_from_now_is_never_taken_for_a_date(work, api):
    body = [f"{{{{ (now + {seconds}) | strftime('%Y') }}}}" for seconds in (0, 2024, 43200)]
    job = {"input": {"key": "row.id"}, "request": {"url": api.url, "json": body}}
    assert rowferry.run(job, rows=[{"id": 1}], folder=work.path).ok


def test_a_literal_from_is_no_mistake_where_there_is_no_row():
    source = {"http": {"url": HOST, "json": {"value": {"from": "2024"}}}}
    request = Job.from_data({"input": source}, "job", Path()).streams[0].leaf.request
    assert request.build({}).body == b'{"from":"2024"}'


def test_columns_and_literals_at_any_depth():
    body = {"a": [{"from": "x y"}, {"b": {"from_column": "x y"}}], "c": {"value": {"from": "{{ x }}"}}, "d": 1.10}
    assert loads(build({"x y": "{{ 1 }}"}, json=body).body) == {
        "a": ["{{ 1 }}", {"b": "{{ 1 }}"}],
        "c": {"from": "{{ x }}"},
        "d": Decimal("1.1"),
    }


def test_omit_drops_a_field_wherever_it_is():
    maybe = "{{ row.x or omit }}"
    parts = {"url": f"{HOST}/?a={maybe}&b=1", "query": {"c": maybe}, "headers": {"D": maybe}}
    request = build({"x": ""}, **parts, json={"e": maybe, "f": [maybe, 1], "g": "{{ 1 if row.x }}"})
    assert (request.url, request.body) == (f"{HOST}/?b=1", b'{"f":[1]}')
    assert "d" not in request.headers


def test_text_with_statements():
    source = "{% for tag in row.x | split %}{{ loop.index }}={{ tag }};{% endfor %}{# kept #}"
    assert build({"x": "a,b"}, body=source).body == b"1=a;2=b;{# kept #}"


def test_values_in_a_url_are_encoded_and_a_base_is_not():
    request = build(
        {"id": "a/b#c", "q": "x+y&z"}, {"BASE": f"{HOST}/v1/"}, url="{{ env.BASE }}/{{ row.id }}?q={{ row.q }}"
    )
    assert request.url == f"{HOST}/v1/a%2Fb%23c?q=x%2By%26z"


@pytest.mark.parametrize("cell", ["", ".", "..", None])
@pytest.mark.parametrize("path", ["/users/{{ row.x }}", "/users/{{ row.x }}/notes", "/{{ row.x | trim }}?a=1"])
def test_a_segment_that_would_name_another_address(path, cell):
    with pytest.raises(RowError, match="another address"):
        build({"x": cell}, url=HOST + path)


def test_a_row_cannot_choose_the_host():
    with pytest.raises(RowError, match="host name"):
        build({"x": ".other.test"}, url=HOST + "{{ row.x }}")
    with pytest.raises(rowferry.JobError, match="not all of it"):
        compiled(url="{{ row.x }}")


@pytest.mark.parametrize("cell", ["a\nb", "a\rb", "a\0"])
def test_a_header_cannot_hold_a_line_break(cell):
    with pytest.raises(RowError, match="line break"):
        build({"x": cell}, headers={"X-Name": {"from": "x"}})


def test_forms_and_queries_nest():
    fields = {"a": {"b": ["{{ row.x }}", True]}, "c[]": [1, 2], "d": None}
    request = build({"x": "é &"}, query=fields, form=fields)
    pairs = [("a[b][0]", "é &"), ("a[b][1]", "true"), ("c[]", "1"), ("c[]", "2"), ("d", "")]
    assert parse_qsl(request.body.decode(), True) == parse_qsl(urlsplit(request.url).query, True) == pairs


@pytest.mark.parametrize(
    ("method", "parts", "content_type", "body"),
    [
        ("POST", {"json": {"a": {"from": "x"}}}, "application/json", '{"a":"é\\"\\\\\\n"}'),
        ("put", {"form": {"a": {"from": "x"}}}, "application/x-www-form-urlencoded", "a=%C3%A9%22%5C%0A"),
        ("PATCH", {"ndjson": [{"a": 1}, [[2], {"b": 3}]]}, "application/x-ndjson", '{"a":1}\n[2]\n{"b":3}\n'),
        ("DELETE", {"body": "<{{ row.x }}>", "headers": {"Content-Type": "text/xml"}}, "text/xml", '<é"\\\n>'),
        ("POST", {"json": "{{ null }}"}, "application/json", "null"),
        *((method, {}, None, "") for method in ("GET", "HEAD", "OPTIONS", "POST")),
    ],
)
def test_each_method_and_body_on_the_wire(work, api, method, parts, content_type, body):
    request = {"method": method, "url": api.url + "/{{ row.id }}/ä b?q={{ row.id }}", **parts}
    assert rowferry.run({"request": request}, rows=[{"x": 'é"\\\n', "id": "a/b%2e'"}], folder=work.path).ok
    [got] = api.requests
    assert (got.method, got.headers["Content-Type"], got.body.decode()) == (method.upper(), content_type, body)
    assert got.target == "/a%2Fb%252e%27/%C3%A4%20b?q=a%2Fb%252e%27"


def test_a_header_in_any_script_arrives_as_utf_8(work, api):
    request = {"url": api.url, "headers": {"X-Name": "{{ row.x }}", "X-Count": 5}}
    rowferry.run({"request": request}, rows=[{"x": "Zoë 李"}], folder=work.path)
    headers = api.requests[0].headers
    assert (headers["X-Name"].encode("latin-1").decode(), headers["X-Count"]) == ("Zoë 李", "5")


def test_env_comes_from_the_environment_before_the_file(work, api, monkeypatch):
    monkeypatch.setenv("FIRST", "outer")
    work.write(".env", "\ufeffFIRST=inner\r\nexport SECOND='a $b #c'\r\n")
    body = ["{{ env.FIRST }}", "{{ env.SECOND }}", "{{ env.THIRD | default(3) }}"]
    rowferry.run({"request": {"url": api.url, "json": body}}, rows=[{}], folder=work.path)
    assert api.requests[0].json == ["outer", "a $b #c", 3]


@quick
@given(texts)
def test_any_text_arrives_as_it_was(text):
    body = {"a": {"from": "x"}, "b": "{{ row.x }}", "c": "<{{ row.x }}>", "d": "{{ [row.x ~ ''] }}"}
    assert loads(build({"x": text}, json=body).body) == {"a": text, "b": text, "c": f"<{text}>", "d": [text]}


@quick
@given(texts.filter(lambda text: text not in ("", ".", "..")), texts)
def test_any_text_is_one_segment_or_one_value(segment, text):
    fields = {"f": {"from": "t"}}
    request = build({"s": segment, "t": text}, url=HOST + "/a/{{ row.s }}/b?q={{ row.t }}", query=fields, form=fields)
    url = urlsplit(request.url)
    assert [unquote(part) for part in url.path.split("/")] == ["", "a", segment, "b"]
    assert parse_qsl(url.query, True) == [("q", text), ("f", text)]
    assert parse_qsl(request.body.decode(), True) == [("f", text)]


@quick
@given(st.from_regex(r"-?[1-9][0-9]{0,30}(\.[0-9]{1,30})?", fullmatch=True))
def test_any_number_keeps_its_digits(text):
    assert value("X | number", text) == text


@quick
@given(st.text("0123456789.,-+e ", max_size=8), st.sampled_from(["int", "number", "bool", "date", "epoch"]))
def test_a_conversion_gives_json_or_the_rows_error(text, conversion):
    try:
        assert loads(value(f"X | {conversion}", text)) is not None
    except RowError as error:
        assert f"'{text}'" in str(error) or "empty" in str(error)


@quick
@given(st.text("abcXYZ019+/=&<>\"'\\%é _-", min_size=8, max_size=24).filter(lambda text: text == text.strip()))
def test_a_credential_is_masked_however_it_is_echoed(secret):
    mask = compiled({"KEY": secret}, query={"k": "{{ env.KEY }}"}).secrets.mask
    encoded = base64.b64encode(secret.encode()).decode().rstrip("=")
    for echo in (secret, quote(secret, safe=""), quote_plus(secret), json.dumps(secret)[1:-1], encoded):
        assert mask(f"no: {echo}!") == "no: [env.KEY]!"
