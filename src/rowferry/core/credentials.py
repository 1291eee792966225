"""Which names and values are credentials. It is the one list, for headers, fields, parameters and `env` names."""

import re
from functools import lru_cache

LONG = 8
"""A text of this many characters does not turn up by chance, so it can be looked for anywhere."""

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ANYWHERE = re.compile(r"authorization|cookie|secret|passw|passphrase|signature|credential|apikey")
_AT_THE_END = re.compile(r"(token|pwd)$")
_AS_LAST_WORD = frozenset({"auth", "bearer", "creds", "jwt", "key", "pass", "pat", "pw", "sig", "tok"})
_ORDINARY = re.compile(r"\b(idempoten\w*|page|next|continu\w*|sort|partition|sync)(token|key)?\b")
"""A page token and a sort key are no credentials."""


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _surely_names_credential(name: str) -> bool:
    words = _words(name)
    joined = "".join(words)
    if _ANYWHERE.search(joined):
        return True
    return bool(_AT_THE_END.search(joined)) and not _ORDINARY.search(" ".join(words))


@lru_cache(4096)
def names_credential(name: str) -> bool:
    if _surely_names_credential(name):
        return True
    words = _words(name)
    return bool(words) and words[-1] in _AS_LAST_WORD and not _ORDINARY.search(" ".join(words))


def is_literal_credential(name: str, text: str) -> bool:
    """Whether a value that the job spells out in a field of this name is one. `{key: MARKETING}` is data."""
    if not names_credential(name) or not text:
        return False
    if name.lower() == "key":
        return len(text) >= 16 and any(map(str.isdigit, text))
    return len(text) >= LONG or _surely_names_credential(name)
