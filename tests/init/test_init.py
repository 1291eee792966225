"""`rowferry init`: what the job that it writes really sends."""

import base64
import csv
import json
import re
from decimal import Decimal

import pytest
import xlsxwriter

import rowferry
from rowferry.init.curl import parse
from rowferry.init.writer import init

PEOPLE = 'ID,E-mail Address,First Name,age,active,tags,Address City,price\n7,a@x.org,Ada,36,yes,"p, q",Bonn,1.50\n'
SECRET = "s3cr3tVALUE"


@pytest.fixture
def draft(work, api, capsys):
    """Writes the job, and gives its text and what the user was told."""

    def draft(curl, data=PEOPLE, name="people.csv"):
        path = work.path / name if data is None else work.write(name, data)
        init(path, curl and curl.replace("API/", f"{api.url}/"), work.path / "job.yaml")
        return (work.path / "job.yaml").read_text(), capsys.readouterr().out

    return draft


@pytest.fixture
def sent(work, api, draft):
    """The first request of the job, run with each variable that it asks for set to its own name."""

    def sent(*arguments, **options):
        _, told = draft(*arguments, **options)
        env = {name: name for name in re.findall(r"^  (\w+)=\.\.\.", told, re.MULTILINE)}
        assert rowferry.run(work.path / "job.yaml", env=env).ok
        return min(api.requests, key=lambda request: request.body)

    return sent


@pytest.mark.parametrize(
    "command",
    [
        """curl -X POST https://h.test/u -H 'A: b' -d '{"n": "é $"}'""",
        """$ curl -sSLXPOST \\\n  --url https://h.test/u \\ \r\n  -H"A:b" \\\n --data '{"n": "é $"}' | jq .""",
        """curl --request=post --header "A: b" --compressed -m 5 -o out h.test/u --json "{\\"n\\": \\"é \\$\\"}" """,
        """curl 'https://h.test/u' \\   -H 'A: b' \\ --data-raw $'{"n":\\n"\\u00e9 $"}'""",
        """curl ^"https://h.test/u^" ^\n  -H ^"A: b^" ^\n  --data-raw ^"^{^\\^"n^\\^":^\\^"é ^$^\\^"^}^\"""",
        """curl.exe https://h.test/u `\n -H 'A: b' --data-binary '{"n": "é $"}'\n# it's a comment""",
    ],
)
def test_curl_as_people_print_it(command):
    curl = parse(command)
    assert (curl.method, curl.url, curl.headers) == ("POST", "https://h.test/u", {"A": "b"})
    assert (curl.kind, curl.body) == ("json", {"n": "é $"})


def test_get_moves_the_data_into_the_query():
    curl = parse("curl -G localhost:1/s?a=1 --data-urlencode 'q=x & y' -d n=2")
    assert (curl.method, curl.url, curl.kind) == ("GET", "http://localhost:1/s", None)
    assert curl.query == {"a": "1", "q": "x & y", "n": "2"}


@pytest.mark.parametrize(
    ("command", "why"),
    [
        (f"wget {SECRET}", "not a curl command"),
        ("", "not a curl command"),
        (f"curl -H 'Authorization: {SECRET}", "not closed"),
        (f"curl -u {SECRET}", "one URL"),
        (f"curl h.test --unheard-of {SECRET}", "one URL"),
        ("curl h.test -H", "-H has no value"),
        ("curl h.test -F a=@b", "--form"),
        ("curl h.test -d @body.json", "from a file"),
        (f"""curl h.test -d '{{"a": "{SECRET}", ...}}'""", "not valid JSON"),
        ("curl h.test -X FETCH", "method"),
        (f"curl h.test --digest -u ann:{SECRET}", "--digest"),
        (f"curl h.test -d tag=a -d tag={SECRET}", "repeats 'tag'"),
    ],
)
def test_a_command_that_cannot_be_used_writes_nothing(work, draft, command, why):
    with pytest.raises(rowferry.JobError, match=why) as raised:
        init(work.write("people.csv", PEOPLE), command, work.path / "job.yaml")
    assert SECRET not in str(raised.value)
    assert not (work.path / "job.yaml").exists()


def test_columns_fill_nested_fields_with_the_samples_types(sent):
    sample = {
        "user": {"email": "s@s", "givenName": "S", "age": 1, "active": False, "tags": ["s"]},
        "address": {"city": "S"},
        "lines": [{"price": 9.5}, {"price": 2}],
    }
    assert sent(f"curl API/users -d '{json.dumps(sample)}'").json == {
        "user": {"email": "a@x.org", "givenName": "Ada", "age": 36, "active": True, "tags": ["p", "q"]},
        "address": {"city": "Bonn"},
        "lines": [{"price": Decimal("1.50")}],
    }


def test_a_field_with_no_column_is_marked_and_not_sent(work, api, draft):
    job, told = draft("""curl API/u -d '{"email": "s", "plan": "pro", "boss": {"email": "b"}}'""")
    assert re.search(r"# plan: pro +# TODO", job)
    assert "json.plan" in told and "json.boss.email" in told
    assert "# key: row.ID" in job
    rowferry.run(work.path / "job.yaml")
    assert api.requests[0].json == {"email": "a@x.org"}


def test_a_field_goes_by_its_wrappers_name(sent):
    request = sent("""curl API/u -d '{"email": {"value": "s"}, "First name": {"title": [{"text": "s"}]}}'""")
    assert request.json == {"email": {"value": "a@x.org"}, "First name": {"title": [{"text": "Ada"}]}}


def test_a_form_with_a_key_as_its_login(sent):
    request = sent(f"curl API/c -u {SECRET}: -H 'Idempotency-Key: 1' -d email=s -d 'metadata[id]'=1 -d 'tags[]=a'")
    assert request.body == b"email=a%40x.org&metadata%5Bid%5D=7&tags%5B%5D=p&tags%5B%5D=q"
    assert request.headers["Authorization"] == "Basic " + base64.b64encode(b"API_KEY:").decode()
    assert len(request.headers["Idempotency-Key"]) > 10


@pytest.mark.parametrize(
    ("command", "target"),
    [
        ("-X PUT API/users/{id}", "/users/7"),
        ("-X PUT API/users/:user_id", "/users/7"),
        ("-X DELETE API/v1/users/12345", "/v1/users/7"),
        ("API/orgs/<org>/users/$FIRST_NAME", "/orgs/ORG/users/Ada"),
        ("'API/find?email=s&name=Sample'", "/find?email=a%40x.org"),
        ("'API/users?api-version=3' -d email=s", "/users?api-version=3"),
    ],
)
def test_the_url(sent, command, target):
    assert sent(f"curl {command}").target == target


@pytest.mark.parametrize(
    "part",
    [
        *(f"API/u -H '{header}'" for header in ("Authorization: Bearer @", "Authorization: token @", "X-Api-Key: @")),
        *(f"API/u -H '{header}'" for header in ("authorization: @", "Cookie: a=@", "X-Auth-User-Session: @")),
        *("API/u -H 'X-Odd: @0123456789'", "API/u -e 'https://h.test/?t=@'", "API/u -b a=@", "API/u -u me:@"),
        *("API/u -u @:X", "API/u -u 'me:$@'", "API/u --oauth2-bearer @", "'API/u?api_key=@'", "'API/u?key=@' -d id=1"),
        *("'API/u?code=@0123456789' -d id=1", "API/hooks/@0123456789 -d id=1", "API/u -d token=@ -d id=1"),
        *("API/u -d 'user[password]=@'", """API/u -d '{"auth": {"id": 1, "pin": "@"}, "accessToken": "@"}'"""),
        """API/u -d '{"credentials": {"a": {"b": ["@"]}}}'""",
        """API/u -d '{"note": "@0123456789"}'""",
        "API/u -H 'Content-Type: text/xml' -d '<key>@</key>'",
    ],
)
def test_no_credential_is_written_or_shown(work, draft, part):
    job, told = draft("curl " + part.replace("@", SECRET))
    assert SECRET.lower() not in (job + told).lower()
    env = dict.fromkeys(re.findall(r"^  (\w+)=\.\.\.", told, re.MULTILINE), "a-value")
    assert rowferry.validate(work.path / "job.yaml", env=env) == 1


def test_a_password_in_the_url_becomes_a_login(api, sent):
    request = sent(f"curl http://me:{SECRET}@127.0.0.1:{api.port}/u -d id=1")
    assert request.headers["Authorization"] == "Basic " + base64.b64encode(b"API_USER:API_PASSWORD").decode()


def test_placeholders_keep_their_names(sent):
    request = sent("""curl API/u -H "Authorization: Bearer $GH_TOKEN" -H 'X-Org: o-${ORG}' -H 'Key: <your key>'""")
    assert [request.headers[name] for name in ("Authorization", "X-Org", "Key")] == ["Bearer GH_TOKEN", "o-ORG", "KEY"]


def test_empty_cells_are_left_out_where_they_cannot_be_converted(sent, api):
    sent("""curl API/u -d '{"id": "s", "n": 1}'""", "id,n\n1,\n2,5\n")
    assert sorted((request.json for request in api.requests), key=len) == [{"id": "1"}, {"id": "2", "n": 5}]


def test_typed_files(work, api, sent):
    with xlsxwriter.Workbook(work.path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["zip", "n"])
        sheet.write_row(1, 0, [53111, 2.5])
    request = sent("""curl API/u -d '{"postal_code": "1", "n": 1}'""", None, "a.xlsx")
    assert request.json == {"postal_code": "53111", "n": Decimal("2.5")}


def test_json_rows_keep_their_nested_values_and_may_lack_fields(api, sent):
    sent("""curl API/u -d '{"a": {"x": 0}, "n": 0}'""", '{"a": {"y": [1]}}\n{"n": 2}\n', "a.jsonl")
    assert sorted(request.body for request in api.requests) == [b'{"a":{"y":[1]}}', b'{"n":2}']


@pytest.mark.parametrize("with_curl", [False, True])
def test_awkward_column_names_stay_text(work, api, draft, with_curl):
    names = [
        "007",
        "true",
        "null",
        "a: b",
        "# c",
        "it's",
        'a "q"',
        "x\ny",
        "-",
        "é😀",
        "a\\b",
        "from",
        "a\u2028b",
        "1e3",
    ]
    with (work.path / "odd.csv").open("w", newline="") as file:
        csv.writer(file).writerows([names, range(len(names))])
    body = json.dumps(dict.fromkeys(names, 0)).replace("'", "'\\''")
    job, _ = draft(f"curl API/u -d '{body}'" if with_curl else None, None, "odd.csv")
    rowferry.run(work.write("job.yaml", job.replace("https://api.example.com", api.url)))
    assert api.requests[0].json == {name: n if with_curl else str(n) for n, name in enumerate(names)}


def test_a_column_that_repeats_is_no_key(draft):
    job, _ = draft(None, "id,order_id\n1,a\n1,b\n")
    assert "# key: row.order_id" in job


def test_the_command_never_overwrites_and_never_sends(work, api):
    work.write("data/my people.csv", PEOPLE)
    work.write("jobs/keep", "")
    arguments = (
        "init",
        "data/my people.csv",
        "--from-curl",
        f"curl {api.url}/$(touch_it) -d id=1",
        "-o",
        "jobs/a.yaml",
    )
    assert work.run(*arguments).code == 0
    assert rowferry.validate(work.path / "jobs/a.yaml") == 1
    work.write("jobs/a.yaml", "mine")
    again = work.run(*arguments)
    assert again.code == 2 and "never overwrites" in again.err
    assert (work.path / "jobs/a.yaml").read_text() == "mine"
    assert not api.requests


@pytest.mark.parametrize(("content", "why"), [("id,name\n", "no valid rows"), (None, "There is no file")])
def test_data_that_teaches_nothing(draft, content, why):
    with pytest.raises(rowferry.InputError, match=why):
        draft(None, content)


def test_repeated_fields_and_headers_all_arrive(sent):
    request = sent("curl 'API/u?f=a&f=b%26c&x[]=1&x[]=2' -H 'Prefer: a' -H 'prefer: b' -d email=s")
    assert request.target == "/u?f=a&f=b%26c&x%5B%5D=1&x%5B%5D=2"
    assert request.headers["Prefer"] == "a, b"


@pytest.mark.parametrize(
    "path", ["services/T000/B000/abcdefghijklmnopqrstuvwx", "in/aBcDefGhiJKlmnOpqRstUvwx", f"u?key=a&key={SECRET}"]
)
def test_a_secret_in_the_address_stays_out_of_the_job(draft, path):
    job, told = draft(f"curl 'API/{path}' -d email=s")
    assert path[-11:] not in job + told and "env." in job.partition("url:")[2].splitlines()[0]


def test_a_long_name_in_the_path_is_no_secret(sent):
    assert sent("curl API/listAllContactGroupMembers -d email=s").path == "/listAllContactGroupMembers"


def test_a_code_is_not_made_a_number(sent):
    data = 'zip,price,ids,phone,n\n00420,01.5,"1,02",+4915112345,0\n'
    request = sent("""curl API/u -d '{"zip": 1, "price": 1.5, "ids": [1], "phone": 1, "n": 1}'""", data)
    assert request.json == {"zip": "00420", "price": "01.5", "ids": ["1", "02"], "phone": "+4915112345", "n": 0}


def test_a_leading_zero_counts_however_late_it_comes(draft, monkeypatch):
    monkeypatch.setattr("rowferry.init.columns.SAMPLE_CELLS", 10)
    job, told = draft("""curl API/u -d '{"zip": 1}'""", "zip\n" + "12345\n" * 50_000 + "00420\n")
    assert "zip: {from: zip}" in job and "leading 0" in told


def test_tls_files_are_carried_over(work, draft, monkeypatch):
    monkeypatch.chdir(work.path)
    text, said = draft(f"curl --cacert tls/ca.pem -E me.pem:{SECRET} --key me.key API/x -d age=1")
    assert re.search(r'tls:\s+ca_file: "?tls/ca.pem"?\s+cert_file: "?me.pem"?\s+key_file: "?me.key', text)
    assert "the password in --cert" in said
    assert SECRET not in text + said


@pytest.mark.parametrize(("option", "named"), [("-x proxy:8080", "--proxy"), ("-sk", "--insecure"), ("-H @h", "@file")])
def test_an_option_that_is_left_out_is_named(work, draft, option, named):
    assert named not in "".join(draft("curl -s API/x -d age=1"))
    (work.path / "job.yaml").unlink()
    text, said = draft(f"curl {option} API/x -d age=1")
    assert named in text
    assert named in said
