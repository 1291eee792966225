"""The proxies that the environment names.

The HTTP library can read the same variables, but passes over one that it cannot parse, and the rows then go direct.
So each is put in a form that it does parse, or refused.
"""

import os
import re
from typing import Any
from urllib.parse import quote, unquote_to_bytes, urlsplit

import wreq

from rowferry.core.errors import JobError

_SCHEMES = ("http", "https", "socks4", "socks4a", "socks5", "socks5h")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_HOST_AND_PORT = re.compile(r"([A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]+)?")


def proxy_options() -> dict[str, Any]:
    """As keywords of the library's client."""
    exceptions = os.environ.get(_first_set("NO_PROXY", "no_proxy") or "", "")
    if exceptions.strip() == "*":
        return {"no_proxy": True}
    proxies = []
    for usual_name, make_proxy in (("HTTP_PROXY", wreq.Proxy.http), ("HTTPS_PROXY", wreq.Proxy.https)):
        name = _first_set(usual_name, usual_name.lower(), "ALL_PROXY", "all_proxy")
        if name:
            proxies.append(make_proxy(_address_in(name), exclusion=exceptions))
    if not proxies:
        return {}  # the library may still find one in the system's settings
    return {"proxies": proxies}


def _first_set(*names: str) -> str | None:
    for name in names:
        if os.environ.get(name, "").strip():
            return name
    return None


def _address_in(name: str) -> str:
    """No error quotes the variable: in a malformed address, any part may be the password."""
    if name == "HTTP_PROXY" and "REQUEST_METHOD" in os.environ:
        raise JobError("HTTP_PROXY cannot be trusted under CGI, where a visitor can set it. Use http_proxy instead.")
    scheme, rest = "http", os.environ[name].strip()
    if found := _SCHEME.match(rest):
        scheme, rest = found[1].lower(), rest[found.end() :]
    if scheme not in _SCHEMES:
        raise JobError(f"{name} names a kind of proxy that is not supported. Use one of: {', '.join(_SCHEMES)}.")
    login, _, place = rest.rpartition("@")
    place = place.partition("/")[0]
    if not _is_host_and_port(place):
        raise JobError(f"{name} is not a proxy's address. Write it as http://USER:PASSWORD@HOST:PORT, or unset it.")
    if not login:
        return f"{scheme}://{place}"
    user, _, password = login.partition(":")
    return f"{scheme}://{_escaped(user)}:{_escaped(password)}@{place}"


def _is_host_and_port(place: str) -> bool:
    try:
        return bool(_HOST_AND_PORT.fullmatch(place)) and urlsplit(f"//{place}").port != 0
    except ValueError:
        return False


def _escaped(text: str) -> str:
    """What is escaped already is not escaped twice."""
    return quote(unquote_to_bytes(os.fsencode(text)), safe="")
