"""The job's environment, and keeping its credentials out of everything stored or printed."""

import base64
import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, quote_plus, unquote

Place = tuple[str | int, ...]

SECRET_LENGTH = 8
"""An `env` value this long is treated as a credential."""

QUOTED_CHARACTERS = 80
"""How much of a value an error quotes."""

_CREDENTIAL_NAME = re.compile(
    r"authorization|cookie|secret|passw|signature|credential|api[-_]?key|(^|[-_])(auth|key|pwd|sig)$|token$", re.I
)
_NOT_CREDENTIAL = re.compile(r"idempoten|page|next|continu|sort|partition|sync", re.I)
_SURELY_CREDENTIAL = re.compile(r"(secret|password|passwd|pwd|api[-_]?key|token)$", re.I)
_FIELD_IN_TEXT = re.compile(r'(?<![\w-])([\w-]+)(?:"?\s*[:=]\s*"([^"]+)|=([^&\s"]+)|>([^<]+)</)')
_MARK = re.compile(r"[^A-Za-z0-9_.-]")
_PASSWORD_IN_URL = re.compile(r"://[^/:@\s]*:([^/\s]+)@")


def names_credential(name: str) -> bool:
    """Whether a header or query parameter of this name holds a credential."""
    return bool(_CREDENTIAL_NAME.search(name)) and not _NOT_CREDENTIAL.search(name)


def _literal_credentials(node: Any, place: Place, name: str = "") -> Iterator[tuple[Place, str]]:
    if isinstance(node, dict | list):
        for key, item in node.items() if isinstance(node, dict) else enumerate(node):
            inner = key if isinstance(key, str) and key != "value" else name
            yield from _literal_credentials(item, (*place, key), inner)
    elif type(node) is str and not names_credential(name):
        for field, *texts in _FIELD_IN_TEXT.findall(re.sub(r"(?s)\{\{.*?\}\}", "{{", node)):
            if names_credential(field):
                yield from _literal_credentials("".join(texts), (*place, field), field)
    elif type(node) in (str, int) and names_credential(name) and not re.search(r"\{[{%]", text := str(node)):
        shortest = 4 if _SURELY_CREDENTIAL.search(name) else SECRET_LENGTH
        is_data = name.lower() == "key" and not (len(text) >= 16 and re.search(r"\d", text))  # as in {key: MARKETING}
        if len(text) >= shortest and not is_data:
            yield place, text


def _spellings(value: str) -> list[str]:
    """The ways in which a server or a message may echo a value. Stored placeholders name one by its index."""
    escaped = json.dumps(value)[1:-1]
    encoded = quote(value, safe="")
    return [
        value,
        encoded,
        quote(value),
        quote_plus(value),
        re.sub(r"%[0-9A-F]{2}", lambda code: code[0].lower(), encoded),
        quote(encoded, safe=""),
        escaped,
        escaped.replace("/", "\\/"),
        json.dumps(value, ensure_ascii=False)[1:-1],
        re.sub(r"[&<>]", lambda mark: f"\\u{ord(mark[0]):04x}", escaped),
        value.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;").replace('"', "&quot;"),
        base64.b64encode(value.encode(errors="replace")).decode().rstrip("="),
        value[:QUOTED_CHARACTERS],
    ]


def _escaped_anyhow(value: str) -> str:
    """A pattern for `value`, whichever of its marks a server escapes, for a URL, JSON or HTML."""

    def ways(mark: str) -> str:
        percent = "".join(f"%(?:25)?{byte:02x}" for byte in mark.encode(errors="replace"))
        code = ord(mark)
        found = [rf"\\{{0,3}}{re.escape(mark)}", percent, rf"\\{{1,2}}u{code:04x}", f"&#0*{code};", f"&#x0*{code:x};"]
        if mark in "&<>\"'":
            found.append("&[a-z]{2,4};")
        if mark in " +":
            found += ["[ +]", "%20"]
        return f"(?i:{'|'.join(found)})"

    return "".join(ways(char) if _MARK.match(char) else re.escape(char) for char in value)


class Secrets:
    def __init__(self) -> None:
        self._labels: dict[str, tuple[str, int]] = {}
        self._values: dict[str, list[str]] = {}
        self._pattern: re.Pattern[str] | None = None
        self._with_marks: dict[str, str] = {}
        self._in_bodies: Secrets | None = None
        """Kept apart, as stored digests are made with these unmasked."""
        self.places_in_bodies: list[Place] = []

    def __bool__(self) -> bool:
        return bool(self._labels)

    def add(self, label: str, value: str) -> None:
        if not value.strip() or value in self._labels:
            return
        while label in self._values and not label.endswith("_token"):  # `reveal` needs each to have its own
            label += "'"
        self._values[label] = _spellings(value)
        for index, spelling in enumerate(self._values[label]):
            self._labels.setdefault(spelling, (label, index))
        self._pattern = None
        if len(value) >= SECRET_LENGTH and _MARK.search(value):
            self._with_marks[_escaped_anyhow(value)] = label
        self.add_password_of(label, value)
        if label.startswith("cookie"):
            for crumb in re.findall(rf"=([^;\s]{{{SECRET_LENGTH},}})", value):
                self.add("a cookie", crumb)

    def add_password_of(self, label: str, url: str) -> None:
        if password := _PASSWORD_IN_URL.search(url):
            self.add(f"{label} password", unquote(password[1]))

    def add_literals(self, node: Any, place: Place) -> None:
        """The credentials that the job spells out in a body, at any depth."""
        for found, value in _literal_credentials(node, place):
            self._in_bodies = self._in_bodies or Secrets()
            self._in_bodies.add(".".join(map(str, found)), value)
            self.places_in_bodies.append(found)

    def mask(self, text: str, literals_only: bool = False) -> str:
        """`text` with each credential replaced by its name."""
        text = self.mask_for_digest(text, literals_only)
        return self._in_bodies.mask(text) if self._in_bodies and not literals_only else text

    def mask_for_digest(self, text: str, literals_only: bool = False) -> str:
        """It leaves a body's literals; with `literals_only`, it masks only the long ones that the job spells out."""

        def name(found: re.Match[str]) -> str:
            label = self._labels[found[0]][0]
            is_literal = not label.startswith("env.") and len(found[0]) >= SECRET_LENGTH
            return f"[{label}]" if is_literal or not literals_only else found[0]

        text = self._matcher().sub(name, text)
        if literals_only:
            return text
        for pattern, label in self._with_marks.items():
            text = f"[{label}]".join(re.split(pattern, text))
        return text

    def conceal(self, text: str) -> str:
        """Like `mask`, but `reveal` can put back the credentials of that later day."""
        text = self._matcher().sub(lambda found: "\ue000{}\ue001{}\ue002".format(*self._labels[found[0]]), text)
        return self._in_bodies.conceal(text) if self._in_bodies else text

    def reveal(self, text: str) -> str:
        def value(found: re.Match[str]) -> str:
            return self._values[found[1]][int(found[2])] if found[1] in self._values else found[0]

        text = self._in_bodies.reveal(text) if self._in_bodies else text
        return re.sub("\ue000([^\ue000\ue001]*)\ue001([0-9]+)\ue002", value, text)

    def _matcher(self) -> re.Pattern[str]:
        if self._pattern is None:
            # A short password is masked only as a whole word, or it would eat into ordinary text.
            options = [
                re.escape(text) if len(text) >= SECRET_LENGTH else rf"(?<![^\W_]){re.escape(text)}(?![^\W_])"
                for text in sorted(self._labels, key=len, reverse=True)
            ]
            self._pattern = re.compile("|".join(options) or "(?!)")
        return self._pattern
