"""What templates run in: Jinja's sandbox, with exact numbers, our filters and bounded values."""

import functools
import operator
from collections.abc import Callable
from decimal import Context, Decimal, localcontext
from typing import Any

from jinja2 import ChainableUndefined
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rowferry.core.errors import RowError
from rowferry.core.values import OMIT, Missing, exact_number, to_json, to_text
from rowferry.job import conversions, growth
from rowferry.job.expression import absent, lookup, text_of

_QUOTIENT = Context(prec=34)
_SEQUENCES = (str, bytes, list, tuple)
_BEYOND = 10**conversions.MAX_DIGITS
_EXACT = {"+": conversions.EXACT.add, "-": conversions.EXACT.subtract, "*": conversions.EXACT.multiply}
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _QUOTIENT.divide,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": lambda left, right: Decimal(left) ** right,
}


class _Undefined(Missing, ChainableUndefined):  # type: ignore[misc]
    def __init__(self, *_: Any, name: Any = "", **__: Any) -> None:
        ChainableUndefined.__init__(self, name=name)
        self.missing_name = name


def _calculate(context: Any, symbol: str, left: Any, right: Any) -> Any:
    if type(left) is int and type(right) is int and symbol in "+-*":
        if abs(result := _OPERATORS[symbol](left, right)) >= _BEYOND:
            raise OverflowError
        return result
    for side in (left, right):
        if isinstance(side, Missing):
            return side
    if symbol in _EXACT and {type(left), type(right)} <= {int, Decimal}:  # entering a context costs a microsecond
        return conversions.whole(_EXACT[symbol](left, right))
    if symbol == "%" and isinstance(left, str | bytes):
        growth.check_format(left, right)
    elif symbol == "+" and type(left) is type(right) and isinstance(left, _SEQUENCES):
        growth.check_length(len(left) + len(right))
    elif isinstance(left, str | bytes) or isinstance(right, str | bytes):
        raise RowError(f"`{symbol}` needs numbers, and got text. Convert it first: `| number` or `| int`.")
    elif symbol == "*" and (isinstance(left, list | tuple) or isinstance(right, list | tuple)):
        raise RowError("`*` needs numbers, and got a list.")
    with localcontext(conversions.EXACT):
        return conversions.whole(_OPERATORS[symbol](left, right))


def _value_index(function: Callable[..., Any]) -> int:
    """Jinja passes some filters its context first."""
    return 1 if hasattr(function, "jinja_pass_arg") else 0


def _passing_nothing(function: Callable[..., Any]) -> Callable[..., Any]:
    """The filter, changed to hand on null or a missing value, which Jinja would turn into 'None' or ''."""
    at = _value_index(function)

    @functools.wraps(function)
    def guarded(*arguments: Any, **options: Any) -> Any:
        value = arguments[at]
        if type(value) is not str and (value is None or isinstance(value, Missing)):
            return value
        return function(*arguments, **options)

    return guarded


def _bounded(function: Callable[..., Any], check: Callable[..., None]) -> Callable[..., Any]:
    at = _value_index(function)

    @functools.wraps(function)
    def checked(*arguments: Any, **options: Any) -> Any:
        check(*arguments[at:], **options)
        return function(*arguments, **options)

    return checked


def _join(items: Any, d: str = "", attribute: Any = None) -> str:
    texts = [text_of(item if attribute is None else lookup(item, attribute)) for item in items]
    growth.check_length(len(texts) * len(d))
    return d.join(texts)


def _default(value: Any, default_value: Any = "", boolean: bool = False) -> Any:
    return default_value if isinstance(value, Missing) or (boolean and not value) else value


def _concatenate(parts: list[Any]) -> Any:
    for part in parts:
        if isinstance(part, Missing):
            return part
    text = "".join(map(to_text, parts))
    growth.check_length(len(text))
    return text


def _without_omitted(value: Any) -> Any:
    items = value.values() if isinstance(value, dict) else value
    for item in items:
        if isinstance(item, Missing) and item is not OMIT:
            raise absent(item)
    if isinstance(value, dict):
        return {key: item for key, item in value.items() if item is not OMIT}
    return [item for item in value if item is not OMIT]


def _listed(function: Callable[..., Any]) -> Callable[..., Any]:
    """The filter, giving a list where Jinja gives a generator."""
    return functools.wraps(function)(lambda *arguments, **options: list(function(*arguments, **options)))


def _make_environment() -> ImmutableSandboxedEnvironment:
    # A comment mark that cannot be typed leaves {# as text.
    env: Any = ImmutableSandboxedEnvironment(
        undefined=_Undefined, comment_start_string="\0#", keep_trailing_newline=True, optimized=False, finalize=text_of
    )
    attribute = env.getattr

    def method(value: Any, name: str) -> Any:
        if isinstance(found := attribute(value, name), Missing):
            kind = "a missing value" if isinstance(value, Missing) else "this value"
            raise RowError(f"`{name}` cannot be used on {kind}. Use a filter, such as `| default('')` or `| string`.")
        return _bounded(found, functools.partial(growth.CHECKS[name], value)) if name in growth.CHECKS else found

    env.getattr = env.getitem = lookup
    env.intercepted_binops = frozenset(_OPERATORS)
    env.call_binop = _calculate
    env.globals = {"omit": OMIT}
    lazy = ("map", "select", "reject", "selectattr", "rejectattr", "unique", "batch", "slice", "items")
    filters = env.filters | {name: _listed(env.filters[name]) for name in lazy} | conversions.FILTERS
    filters |= {name: _bounded(filters[name], check) for name, check in growth.CHECKS.items() if name in filters}
    filters["join"] = _join
    filters["reverse"] = lambda value: value[::-1]
    del filters["random"]  # what was checked must be what is sent
    env.filters = {name: _passing_nothing(function) for name, function in filters.items()} | {
        "default": _default,
        "d": _default,
        **dict.fromkeys(("length", "count"), lambda value: len(value or ())),
        "tojson": lambda value: value if isinstance(value, Missing) else to_json(value).decode(),
        "_attribute": attribute,
        "_method": method,
        "_decimal": exact_number,
        "_concatenate": _concatenate,
        "_without_omitted": _without_omitted,
    }
    env.tests |= {"defined": lambda value: not isinstance(value, Missing)}
    env.tests |= {"undefined": lambda value: isinstance(value, Missing)}
    return env  # type: ignore[no-any-return]


ENV = _make_environment()
