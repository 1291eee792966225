"""Reads a curl command, as documentation and browsers print it. It is never run, and errors never quote its values."""

import re
import shlex
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qs, quote

import msgspec
from msgspec import Struct

from rowferry.core.errors import JobError
from rowferry.core.json_limits import is_too_deep
from rowferry.core.values import from_json, from_json_lines
from rowferry.core.wire import METHODS
from rowferry.job.document import MAX_DEPTH

_SHORT = {"X": "request", "H": "header", "d": "data", "u": "user", "G": "get", "I": "head", "b": "cookie"}
_SHORT |= {"A": "user-agent", "e": "referer", "F": "form", "T": "upload-file"}
_SHORT |= {"E": "cert", "x": "proxy", "U": "proxy-user", "k": "insecure", "K": "config"}
_SHORT |= dict.fromkeys("owmcDCr", "output")
_TLS_KEYS = {"cacert": "ca_file", "cert": "cert_file", "key": "key_file"}
_NOT_CARRIED = {
    "proxy": "-x (--proxy): set HTTPS_PROXY or HTTP_PROXY in the environment",
    "proxy-user": "-U (--proxy-user): put the login into the address in HTTPS_PROXY",
    "insecure": "-k (--insecure): certificates are always checked, so name the server's in execution.tls.ca_file",
    "capath": "--capath: name one file of certificates in execution.tls.ca_file",
    "pass": "--pass: the key in execution.tls must have no password",
    "cert-type": "--cert-type: the files in execution.tls must be PEM",
    "resolve": "--resolve: the host in the URL is looked up as usual",
    "config": "-K (--config): put that file's options into the command",
}
_TAKES_VALUE = re.compile(
    r"request|header|data(-.*)?|json|user|url(-query)?|cookie(-jar)?|user-agent|referer|oauth2-bearer|form(-string)?"
    r"|upload-file|output|write-out|max-(time|redirs)|connect-timeout|retry(-delay|-max-time)?|proxy(-user)?|cacert"
    r"|cert|key|resolve|dump-header|limit-rate|aws-sigv4|capath|pass|(cert|key)-type|config"
)
_CERT_PASSWORD = re.compile(r"(?<=..):.*")  # A colon after one letter is a drive's.
_QUOTING = re.compile(
    r"""[\\`][ \t]*\n | \\. | \$'(?P<ansi>(?:[^'\\]|\\.)*)' | '[^']*' | "(?:[^"\\]|\\.)*" | (?<!\S)\#[^\n]*""",
    re.VERBOSE | re.DOTALL,
)


class Curl(Struct):
    method: str
    url: str
    """Without its query and its password."""
    query: dict[str, Any]
    headers: dict[str, str]
    user: str | None
    kind: str | None = None
    """The job's name for this kind of body: json, form, ndjson or body."""
    body: Any = None
    tls: dict[str, str] = {}
    """The files for `execution.tls`."""
    left_out: list[str] = []
    """Options that matter and that the job does not carry, each with what to do."""


def _error(problem: str) -> JobError:
    return JobError(f"--from-curl: {problem}")


def _for_shlex(found: re.Match[str]) -> str:
    """Respells what a shell understands and shlex does not."""
    text = found[0]
    if found["ansi"] is not None:
        plain = found["ansi"].encode("latin-1", "backslashreplace").decode("unicode_escape")
        return shlex.quote(plain.encode("utf-16", "surrogatepass").decode("utf-16"))
    if text[0] == '"':
        return re.sub(r"(\\\\)|\\([$`])|\\\n", r"\1\2", text)
    return " " if text[0] == "#" or text[-1] == "\n" else text


def _words(command: str) -> list[str]:
    command = command.replace("\r\n", "\n").replace("\u00a0", " ").strip().removeprefix("$ ")
    if re.search(r'\s\^["\n]', command):  # for Windows' cmd
        command = re.sub(r"\^(.)", lambda found: found[1].replace("\n", " "), command, flags=re.DOTALL)
    try:
        # A space alone is what remains of a line continuation that was pasted into one line.
        words = [word for word in shlex.split(_QUOTING.sub(_for_shlex, command)) if word != " "]
    except ValueError:
        raise _error("a quote or an escape is not closed. Put the whole command in one pair of quotes.") from None
    if not words or words[0].lower() not in ("curl", "curl.exe"):
        raise _error("this is not a curl command. Give one such as 'curl https://api.example.com/users -d name=Ada'.")
    end = next((at for at, word in enumerate(words) if word in ("|", ">", "&&", ";", "2>&1")), None)
    return [word.lstrip(" ") if word.startswith(" -") else word for word in words[1:end]]


def _options(words: Iterator[str]) -> Iterator[tuple[str, str]]:
    """Each option under its long name, with its value."""

    def value(option: str) -> str:
        if (word := next(words, None)) is None:
            raise _error(f"{option} has no value. Copy the whole command.")
        return word

    for word in words:
        if word.startswith("--"):
            name, equals, attached = word[2:].partition("=")
            yield name, attached if equals or not _TAKES_VALUE.fullmatch(name) else value(word)
        elif word.startswith("-"):
            for at, letter in enumerate(word[1:], 2):
                name = _SHORT.get(letter, "")
                if _TAKES_VALUE.fullmatch(name):
                    yield name, word[at:] or value(f"-{letter}")
                    break
                yield name, ""
        else:
            yield "url", word


def _fields(encoded: list[str]) -> dict[str, Any]:
    """A name that is repeated, or ends in [], has a list."""
    fields = parse_qs("&".join(encoded), keep_blank_values=True)
    return {name: values if len(values) > 1 or name.endswith("[]") else values[0] for name, values in fields.items()}


def repeated(fields: dict[str, Any]) -> list[str]:
    """The names that a job's `query` or `form` cannot repeat."""
    return [name for name, value in fields.items() if isinstance(value, list) and not name.endswith("[]")]


def _encoded(field: str) -> str:
    name, equals, value = field.partition("=")
    return f"{name}={quote(value)}" if equals else quote(field)


def _body(data: list[str], content_type: str) -> tuple[str, Any]:
    text = "&".join(data).strip()
    if "json" not in content_type and not text.startswith(("{", "[")):
        is_form = "urlencoded" in content_type or (not content_type and re.match(r"[^\s<=]+=", text))
        return ("form", _fields(data)) if is_form else ("body", None)
    try:
        body = ("ndjson", from_json_lines(text)) if "ndjson" in content_type else ("json", from_json(text))
    except (msgspec.DecodeError, RecursionError) as error:
        raise _error(f"the body is not valid JSON ({error}). Remove any comments or '...' from it.") from None
    if is_too_deep(text.encode(), MAX_DEPTH):
        raise _error(f"the body is nested more than {MAX_DEPTH} levels deep. Give a flatter sample.")
    return body


def _data(options: list[tuple[str, str]]) -> Iterator[str]:
    for name, value in options:
        if name in ("form", "form-string", "upload-file", "aws-sigv4"):
            raise _error(f"rowferry cannot do what --{name} does. Use the API's JSON or plain form example.")
        if name in ("digest", "ntlm", "negotiate", "anyauth"):
            raise _error(f"rowferry cannot log in as --{name} does. Use the API's example for a token or basic auth.")
        if name == "json" or name.startswith("data"):
            if value.startswith("@") and name != "data-raw":
                raise _error("the body comes from a file. Put a sample of it in the command, in place of the @name.")
            yield _encoded(value) if name == "data-urlencode" else value


def _headers(options: list[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    for name, value in options:
        if name == "header":
            header, colon, text = value.partition(":")
            if header and colon and text.strip() and not header.startswith("@"):
                yield header.strip(), text.strip()
        elif name in ("cookie", "user-agent", "referer"):
            yield name.title(), value
        elif name == "oauth2-bearer":
            yield "Authorization", f"Bearer {value}"


def _tls(given: dict[str, str]) -> dict[str, str]:
    files = {key: given[option] for option, key in _TLS_KEYS.items() if option in given}
    if "cert_file" in files:
        files["cert_file"] = _CERT_PASSWORD.sub("", files["cert_file"])
    return files


def _left_out(options: list[tuple[str, str]]) -> Iterator[str]:
    for name, value in options:
        if name in _NOT_CARRIED:
            yield _NOT_CARRIED[name]
        elif name == "header" and value.startswith("@"):
            yield "-H @file: add that file's headers to request.headers"
        elif name == "cert" and _CERT_PASSWORD.search(value):
            yield "the password in --cert: the key in execution.tls must have none"


def parse(command: str) -> Curl:
    options = list(_options(iter(_words(command))))
    given, headers, data = dict(options), dict[str, str](), list(_data(options))
    for name, value in dict.fromkeys(_headers(options)):
        name = next((earlier for earlier in headers if earlier.lower() == name.lower()), name)
        headers[name] = (
            f"{headers[name]}{';' if name.lower() == 'cookie' else ','} {value}" if name in headers else value
        )
    urls = [value for name, value in options if name == "url"]
    query = [_encoded(value) for name, value in options if name == "url-query"]
    if len(urls) != 1:
        raise _error(f"the command must have one URL, and {len(urls)} words look like one. Check its quotes.")
    url, _, in_url = urls[0].partition("#")[0].partition("?")
    if "://" not in url and not url.startswith(("$", "{", "<")):
        url = f"{'http' if url.startswith(('localhost', '127.')) else 'https'}://{url}"
    if login := re.match(r"(\w+://)([^/]*)@(.*)", url):
        url, given["user"] = login[1] + login[3], given.get("user", login[2])
    if "get" in given:
        query, data = query + data, []
    implied = "POST" if data else "GET"
    method = given.get("request", "HEAD" if "head" in given else implied).upper()
    if method not in METHODS:
        raise _error(f"the method must be one of: {', '.join(METHODS)}.")
    curl = Curl(method, url, _fields([in_url, *query]), headers, given.get("user"))
    curl.tls = _tls(given)
    curl.left_out = list(dict.fromkeys(_left_out(options)))
    if any(data):
        content_type = next((text.lower() for header, text in headers.items() if header.lower() == "content-type"), "")
        curl.kind, curl.body = _body(data, content_type or ("json" if "json" in given else ""))
    if curl.kind == "form" and (names := repeated(curl.body)):
        advice = "Keep one in the command; to send several, replace the job's `form` with a `body` of that text."
        raise _error(
            f"the form repeats '{names[0][:40]}', and a job's form repeats only names that end in []. {advice}"
        )
    return curl
