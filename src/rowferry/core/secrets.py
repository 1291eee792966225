"""Keeps a job's credentials out of what is printed or stored.

Two kinds of value are known here. A credential is hidden everywhere. A setting, which is any other long `env` value, is
hidden only in messages, in case it is a credential under an ordinary name.
"""

import base64
import json
import re
from collections.abc import Iterable
from urllib.parse import quote, quote_plus, unquote

from rowferry.core.credentials import LONG

QUOTED_CHARACTERS = 80
"""How much of a value an error quotes."""

PASSWORD_IN_URL = re.compile(r"://[^/:@\s]*:([^/\s]+)@")

_MARK = re.compile(r"[^A-Za-z0-9_.-]")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_PLACEHOLDER = re.compile("\ue000([^\ue000\ue001]*)\ue001([0-9]+)\ue002")
_AS_A_WORD = r"(?<![^\W_]){}(?![^\W_])"
_AS_A_VALUE = r'(?:(?<==){0}(?=[&#"])|(?<="){0}(?="))'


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
        self._spellings: dict[str, list[str]] = {}
        """By label."""
        self._labels: dict[str, tuple[str, int]] = {}
        """For each spelling, its label and its index there."""
        self._credentials: set[str] = set()
        """The labels that are not mere settings."""
        self._escaped: dict[str, str] = {}
        self._patterns: dict[tuple[bool, str], re.Pattern[str]] = {}

    def add(self, label: str, value: str) -> None:
        """A credential. One that is known already keeps its first label."""
        if value.strip():
            self.add_setting(label, value)
            self._credentials.add(self._labels[value][0])
            self._patterns.clear()
        if label.startswith("cookie"):
            for crumb in re.findall(rf"=([^;\s]{{{LONG},}})", value):
                self.add("a cookie", crumb)

    def add_setting(self, label: str, value: str) -> None:
        if not value.strip() or value in self._labels:
            return
        # `reveal` needs each value to have its own label, but for a token that a newer one replaces.
        while label in self._spellings and not label.endswith("_token"):
            label += "'"
        self._spellings[label] = _spellings(value)
        for index, spelling in enumerate(self._spellings[label]):
            self._labels.setdefault(spelling, (label, index))
        self._patterns.clear()
        if len(value) >= LONG and _MARK.search(value):
            self._escaped[_escaped_anyhow(value)] = label
        self.add_password_of(label, value)

    def add_password_of(self, label: str, url: str) -> None:
        if password := PASSWORD_IN_URL.search(url):
            self.add(f"{label} password", unquote(password[1]))

    def values(self) -> dict[str, str]:
        """By label."""
        return {label: spellings[0] for label, spellings in self._spellings.items()}

    def mask(self, text: str) -> str:
        """For a message: each credential and setting is replaced by its name."""
        return self._masked(text, only_credentials=False)

    def mask_credentials(self, text: str) -> str:
        return self._masked(text, only_credentials=True)

    def conceal(self, json_text: str) -> str:
        """For a reply that is stored: `reveal` will put back the credentials of that later day."""
        pattern = self._pattern(only_credentials=True, if_short=_AS_A_VALUE)
        return pattern.sub(lambda found: "\ue000{}\ue001{}\ue002".format(*self._labels[found[0]]), json_text)

    def conceal_links(self, json_text: str) -> str:
        """For a position or a parent. Only its links can hold a credential, and the rest must stay as it is."""

        def concealed(found: re.Match[str]) -> str:
            is_link = "://" in found[0] or "=" in found[0]
            return self.conceal(found[0]) if is_link else found[0]

        return _JSON_STRING.sub(concealed, json_text) if self._credentials else json_text

    def reveal(self, text: str) -> str:
        def value(found: re.Match[str]) -> str:
            spellings = self._spellings.get(found[1])
            return spellings[int(found[2])] if spellings else found[0]

        return _PLACEHOLDER.sub(value, text)

    def _masked(self, text: str, only_credentials: bool) -> str:
        pattern = self._pattern(only_credentials, if_short=_AS_A_WORD)
        text = pattern.sub(lambda found: f"[{self._labels[found[0]][0]}]", text)
        for escaped, label in self._escaped.items():
            if label in self._credentials or not only_credentials:
                text = f"[{label}]".join(re.split(escaped, text))
        return text

    def _pattern(self, only_credentials: bool, if_short: str) -> re.Pattern[str]:
        if (only_credentials, if_short) not in self._patterns:
            known = self._labels.items()
            wanted = [text for text, (label, _) in known if label in self._credentials or not only_credentials]
            self._patterns[only_credentials, if_short] = _any_of(wanted, if_short)
        return self._patterns[only_credentials, if_short]


def _any_of(texts: Iterable[str], if_short: str) -> re.Pattern[str]:
    """A short password is found only where `if_short` allows, or it would eat into ordinary text."""
    options = []
    for text in sorted(texts, key=len, reverse=True):
        options.append(re.escape(text) if len(text) >= LONG else if_short.format(re.escape(text)))
    return re.compile("|".join(options) or "(?!)")
