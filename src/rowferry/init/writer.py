"""`rowferry init`: a commented job for a data file and a sample request, with no credential in it."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rowferry.core.credentials import names_credential
from rowferry.core.errors import JobError
from rowferry.core.values import to_json
from rowferry.init.columns import Columns, cell
from rowferry.init.curl import Curl, parse, repeated
from rowferry.run.wording import for_shell
from rowferry.state.report import relative_to
from rowferry.template.expression import is_template
from rowferry.template.place import Place, dotted

_VARIABLE = re.compile(r"\$\{(\w+)\}|\$([A-Z_][A-Z0-9_]+)\b|\{\{ *([\w-]+) *\}\}")
_PLACEHOLDER = re.compile(rf"{_VARIABLE.pattern}|\{{([\w-]+)\}}|<([\w -]+)>|(?<=/):([A-Za-z_]\w*)|\b(YOUR_[A-Z_]+)")
_TOKEN = re.compile(r"(?=[\w-]*\d)(?=[\w-]*[A-Za-z])[\w-]{20,}|\b(sk|rk|xox.|gh.|key)[-_][\w-]{8,}|://[^/\s]+:[^/\s]+@")
_CREDENTIAL_WORD = re.compile(
    r"token(?!s)|auth(?!or)|session|csrf|xsrf|jwt|(?<![a-z])pass\b|(access|private|app).?key", re.I
)
_ID_OR_STAND_IN = re.compile(r"\w*\d\d\w*|\d|[A-Z_]{2,}")
_NOT_COPIED = re.compile(r"content-length|transfer-encoding|host|accept-encoding|connection|priority|sec-.*")
_USUAL_TYPES = ("application/json", "application/x-www-form-urlencoded", "application/x-ndjson")

_EXECUTION = [
    "concurrency: 4  # requests at once",
    "# rate_limit: {requests_per_second: 10}  # without one, rowferry slows down when the API says 429",
]
_ENDING = """
# To keep what the API answers, such as new ids, beside each row:
# output:
#   file: sent.csv
#   keep_input: true
#   columns: {new_id: "{{ body.id }}"}
"""


def _escaped(json_text: str) -> str:
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in json_text)


def _text(value: str) -> str:
    """YAML that reads back as this text, and stays on one line."""
    if re.fullmatch(r"(?!(true|false|null|yes|no|on|off|y|n)$)[a-z]([\w ./-]*\w)?", value, re.I):
        return value
    return _escaped(json.dumps(value, ensure_ascii=False))


def _literal(value: Any) -> str:
    if not isinstance(value, str):
        return _escaped(to_json(value).decode())
    return f"{{value: {_text(value)}}}" if is_template(value) else _text(value)


def _is_credential(name: str) -> bool:
    return names_credential(name) or bool(_CREDENTIAL_WORD.search(name))


def _is_secret_segment(segment: str, url: str) -> bool:
    """A webhook's secret may have no digit. Elsewhere, few capitals mark a name such as listAllContactGroups."""
    is_random = re.search(r"hook|/services/T", url) or sum(map(str.isupper, segment)) * 4 > len(segment)
    return bool(_TOKEN.search(segment) or (is_random and re.fullmatch(r"[A-Za-z]{20,}", segment)))


def _nested(head: str, lines: list[str]) -> list[str]:
    """The lines under a heading, which is a comment if they all are."""
    return [head if _live(lines) else f"# {head}", *(f"  {line}" for line in lines)]


def _live(lines: list[str]) -> list[str]:
    return [line for line in lines if not line.lstrip().startswith("#")]


class _Draft:
    """Writes the job's `request`, noting what the user must set or decide."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._matched: dict[Place, str] = {}
        self.used: set[str] = set()
        self.variables: dict[str, str] = {}
        """Each `env` name, and what it stands for."""
        self.todo: list[str] = []

    def request(self, curl: Curl) -> list[str]:
        lines = [f"method: {curl.method}", self._url(curl), *self._headers(curl)]
        if query := {name: value for name, value in curl.query.items() if name not in repeated(curl.query)}:
            self._matched |= self._columns.match(query, "query")
            # Beside a body, a query holds settings, such as a version, without which the request would fail.
            lines += self._field(query, ("query",), keep=curl.kind is not None)
        if curl.kind == "body":
            self.todo.append("body: it is neither JSON nor a form, so write it yourself")
            lines.append('# body: "... {{ row.COLUMN }} ..."  # TODO: write the text to send')
        elif curl.kind:
            self._matched |= (matched := self._columns.match(curl.body, curl.kind))
            lines += self._field(curl.body, (curl.kind,), keep=False)
            if not matched:
                self.todo.append(f"{curl.kind}: no field has the name of a column, so no row's values are in the body")
        return lines

    def every_column(self) -> list[str]:
        self._matched = {("json", name): name for name in self._columns.names}
        self.todo.append("url: put the API's address here")
        url = "url: https://api.example.com/items  # TODO: the API's address"
        auth = '# auth: {bearer: "{{ env.API_TOKEN }}"}'
        return ["method: POST", url, auth, *self._field(dict.fromkeys(self._columns.names), ("json",), keep=False)]

    def _env(self, name: str, meaning: str) -> str:
        name = re.sub(r"^(?=\d|$)", "API_", re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_"))
        self.variables.setdefault(name, meaning)
        return f"{{{{ env.{name} }}}}"

    def _named_by(self, placeholder: re.Match[str], meaning: str) -> str:
        name = next(filter(None, placeholder.groups()))
        return self._env(name if placeholder[0][0] == "$" else re.sub(r"^YOUR[ _-]", "", name.upper()), meaning)

    def _credential(self, value: str, name: str, meaning: str) -> str:
        if placeholder := _PLACEHOLDER.fullmatch(value):
            return self._named_by(placeholder, meaning)
        name = re.sub(r"[^A-Z0-9]+", "_", name.upper()).strip("_").removeprefix("X_")
        while name in self.variables:
            name += "_2"
        return self._env(name, meaning)

    def _setting(self, name: str, value: str, meaning: str) -> str | None:
        """The value as a template, if any of it belongs in the environment."""
        if _is_credential(name) or _TOKEN.search(_VARIABLE.sub("", value)) or _PLACEHOLDER.fullmatch(value):
            return _text(self._credential(value, name, meaning))
        if _VARIABLE.search(value):
            return _text(_VARIABLE.sub(lambda found: self._named_by(found, f"part of {meaning}"), value))
        return None

    def _row(self, column: str) -> str:
        self.used.add(column)
        return f"{{{{ {cell(column)} }}}}"

    def _url(self, curl: Curl) -> str:
        segments = curl.url.split("/")
        path_at = 3 if "://" in curl.url else 1
        key = self._columns.key() if curl.method != "POST" else None
        note = ""
        for at, segment in enumerate(segments):
            in_path, own_key = at >= path_at, None if any(segments[at + 1 :]) else key
            filled = self._filled(segment, in_path, own_key)
            is_secret = _is_secret_segment(segment, curl.url)
            if filled == segment and in_path and (is_secret or _ID_OR_STAND_IN.fullmatch(segment)):
                note = "the sample's path holds an id or a stand-in. Check that it is right for every row"
                if own_key:
                    filled = self._row(own_key)
                    note = f"check that the column {_text(own_key)} holds the API's own ids"
                elif is_secret:
                    filled = self._credential(segment, "URL_PART", f"part {at - path_at + 1} of the URL's path")
            segments[at] = filled
        pairs = [self._pair(name, value) for name in repeated(curl.query) for value in curl.query[name]]
        if pairs:
            note = "; ".join(filter(None, [note, "the query repeats a name, so the sample's values go with every row"]))
            segments[-1] += "?" + "&".join(pairs)
        line = f"url: {_text('/'.join(segments))}"
        if not note:
            return line
        self.todo.append(f"url: {note}")
        return f"{line}  # TODO: {note}"

    def _pair(self, name: str, value: str) -> str:
        if _is_credential(name) or _TOKEN.search(value) or _VARIABLE.search(value):
            return f"{quote(name)}={self._credential(value, name, f'a value of {name} in the URL, percent-encoded')}"
        return f"{quote(name)}={quote(value)}"

    def _filled(self, segment: str, in_path: bool, key: str | None) -> str:
        """The URL's segment with a column or a variable for each placeholder. An id at its end takes `key`."""

        def fill(found: re.Match[str]) -> str:
            name = next(filter(None, found.groups()))
            column = self._columns.named(name) if in_path and not _is_credential(name) else None
            if in_path and not column and found.end() == len(found.string) and name.lower().endswith("id"):
                column = key
            return self._row(column) if column else self._named_by(found, f"{found[0]} in the URL")

        return _PLACEHOLDER.sub(fill, f"/{segment}")[1:]

    def _headers(self, curl: Curl) -> list[str]:
        lines, headers = [], []
        for name, value in curl.headers.items():
            lower, (scheme, _, token) = name.lower(), value.partition(" ")
            if _NOT_COPIED.fullmatch(lower) or (lower == "content-type" and value.lower() in _USUAL_TYPES):
                continue
            if "idempoten" in lower:
                lines.append(f"idempotency_key: {_text(name)}  # a key for each row, which makes retries safe")
            elif lower == "authorization" and scheme.isalpha() and token:
                template = self._credential(token.strip(), "API_TOKEN", f"what follows '{scheme}' in {name}")
                if scheme.lower() == "bearer" and curl.user is None:
                    lines += ["auth:", f"  bearer: {_text(template)}"]
                else:
                    headers.append(f"{name}: {_text(f'{scheme} {template}')}")
            else:
                value = value.partition("?")[0] if lower == "referer" else value
                headers.append(f"{_text(name)}: {self._setting(name, value, f'the header {name}') or _literal(value)}")
        if curl.user is not None:
            user, colon, password = curl.user.partition(":")
            is_key = colon and len(password) <= 1  # some APIs take the key as the user's name
            user = self._credential(user, "API_KEY" if is_key else "API_USER", "the login, before the colon")
            password = password if is_key else self._credential(password, "API_PASSWORD", "the password")
            lines += ["auth:", "  basic:", f"    username: {_text(user)}", f"    password: {_text(password)}"]
        return lines + (_nested("headers:", headers) if headers else [])

    def _field(self, sample: Any, place: Place, keep: bool) -> list[str]:
        """The lines for one field. With no column it is a comment, unless we `keep` the sample's value."""
        name, column = str(place[-1]), self._matched.get(place)
        head = "-" if isinstance(place[-1], int) else f"{_text(name)}:"
        if column and not (place[0] == "query" and _is_credential(name)):
            self.used.add(column)
            expression = self._columns.expression(column, sample)
            is_plain = expression == cell(column) and not is_template(column)
            line = f"{head} " + (f"{{from: {_text(column)}}}" if is_plain else _text(f"{{{{ {expression} }}}}"))
            if self._columns.must_stay_text(column, sample):
                note = "the sample has a number, but the column goes as text, to keep a leading 0 or +"
                self.todo.append(f"{dotted(place)}: {note}")
                line += f"  # TODO: {note}"
            return [line]
        if sample and isinstance(sample, dict | list):
            items = sample.items() if isinstance(sample, dict) else enumerate(sample)
            lines = [line for key, item in items for line in self._field(item, (*place, key), keep)]
            own = [line.partition(":")[0] for line in _live(lines) if line[0] != " "]
            if own in (["value"], ["from"], ["from_column"]):
                lines.append(f'_: "{{{{ omit }}}}"  # never sent; alone, `{own[0]}` would not be a field\'s name')
            return _nested(head, lines)
        return self._unmatched(head, sample, place, keep)

    def _unmatched(self, head: str, sample: Any, place: Place, keep: bool) -> list[str]:
        name = next(part for part in reversed(place) if isinstance(part, str))
        is_secret = (
            sample and not isinstance(sample, bool) and any(_is_credential(str(part).rstrip("]")) for part in place)
        )
        if is_secret or (isinstance(sample, str) and (_VARIABLE.search(sample) or (keep and _TOKEN.search(sample)))):
            meaning = f"the field {dotted(place)}"
            setting = None if is_secret else self._setting(name, sample, meaning)
            return [f"{head} {setting or _text(self._credential(str(sample), name, meaning))}"]
        if keep:
            self.todo.append(f"{dotted(place)}: no column matches, so the sample's value goes with every row")
            return [f"{head} {_literal(sample)}  # TODO: the sample's value, sent with every row"]
        self.todo.append(f"{dotted(place)}: no column matches, so it is left out")
        shown = "..." if isinstance(sample, str) and _TOKEN.search(sample) else sample
        return [f"# {head} {_literal(shown)}  # TODO: no column matches. Use {{from: COLUMN}}, or one value for all"]


def _tls(sample: Curl | None, target: Path) -> list[str]:
    """curl finds its files from the working folder, and a job from its own."""
    if sample is None or not sample.tls:
        return []
    lines = []
    for key, name in sample.tls.items():
        path = Path(os.path.expanduser(os.path.expandvars(name)))
        if not path.is_absolute():
            path = Path(relative_to(path.parent, target.parent), path.name)
        lines.append(f"{key}: {_text(path.as_posix())}")
    return _nested("tls:", lines)


def init(data: Path, curl: str | None, target: Path, say: Callable[[str], None] = print) -> None:
    sample = None if curl is None else parse(curl)
    columns = Columns(data)
    draft, key, job = _Draft(columns), columns.key(), for_shell(target)
    request = draft.request(sample) if sample else draft.every_column()
    unused = ", ".join(_text(name) for name in columns.names if name not in draft.used)
    if unused:
        request.append(f"# Columns that are not sent: {unused}")
    lines = [
        "# {from: COLUMN} is a column as it stands, and text with {{ }} is a template.",
        "# env.NAME comes from the environment, or from a .env file beside this one.",
        "version: 1",
        "",
        "input:",
        f"  file: {_text(Path(relative_to(data.parent, target.parent), data.name).as_posix())}",
        "  # With a key, a later run sends only the rows that are new or have changed.",
        f"  # key: {_text(cell(key or 'COLUMN'))}",
        "",
        *_nested("request:", request),
        "",
        *_nested("execution:", [*_EXECUTION, *_tls(sample, target)]),
    ]
    for option in sample.left_out if sample else ():
        draft.todo.append(f"not carried over: {option}")
        lines.append(f"  # TODO: not carried over: {option}")
    try:
        with target.open("x", encoding="utf-8") as file:
            file.write("\n".join([*lines, _ENDING]))
    except FileExistsError:
        raise JobError(f"{target} exists, and init never overwrites a file. Name another with -o.") from None
    except OSError as error:
        raise JobError(f"Cannot write {target}: {error.strerror}. Choose another place with -o.") from None
    say(f"Wrote {target}. It sends {len(draft.used)} of the {len(columns.names)} columns of {data}.")
    if key:
        say(f"The column '{key}' looks like a key. Uncomment `key`, and a later run sends only what is new or changed.")
    if draft.todo:
        say("\n  ".join(["To decide, marked TODO in the file:", *draft.todo]))
    if draft.variables:
        settings = (f"{name}=...  # {meaning}" for name, meaning in draft.variables.items())
        say("\n  ".join([f"Set these in the environment, or in {target.parent / '.env'}:", *settings]))
    say(f"Next:\n  rowferry run {job} --dry-run --limit 1\n  rowferry run {job} --limit 5\n  rowferry run {job}")
