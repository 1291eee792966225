"""What templates run in: Jinja's sandbox, with exact numbers, our filters and bounded values."""

import functools
import operator
import re
from collections.abc import Callable
from decimal import ROUND_HALF_UP, Context, Decimal, localcontext
from typing import Any

from jinja2 import ChainableUndefined
from jinja2.filters import sync_do_sum
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedFormatter

from rowferry.core.errors import RowError
from rowferry.core.values import OMIT, Missing, exact_number, to_json, to_text
from rowferry.template import conversions, growth
from rowferry.template.expression import absent, lookup, text_of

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
_PERCENT = re.compile(r"%(?:\(([^)]*)\))?([-+ #0]*)(\*|\d*)(?:\.(\*|\d*))?[hlL]?(.?)", re.DOTALL)
_FLOAT_DIGITS = 15
"""A binary float gives back any decimal of this many digits."""


class _Undefined(Missing, ChainableUndefined):  # type: ignore[misc]
    def __init__(self, *_: Any, name: Any = "", **__: Any) -> None:
        ChainableUndefined.__init__(self, name=name)
        self.missing_name = name


class _Formatter(SandboxedFormatter):
    def checked_format(self, pattern: str, /, *given: Any, **named: Any) -> str:
        growth.check_format(pattern, *given, **named)
        return self.vformat(pattern, given, named)

    def checked_format_map(self, pattern: str, named: Any) -> str:
        growth.check_format(pattern, named)
        return self.vformat(pattern, (), named)

    def format_field(self, value: Any, format_spec: str) -> Any:
        is_too_long = type(value) is int and abs(value) > 10**13 and format_spec.endswith(tuple("eEfFgG%"))
        return format(Decimal(value) if is_too_long else value, format_spec)


def _percent_field(value: Any, flags: str, width: str, precision: str | None, kind: str) -> str:
    if isinstance(value, Missing):
        raise absent(value)
    if kind in "diu" and isinstance(value, str | Decimal):
        value = conversions.to_int(value)
    elif kind in "eEfFgG":
        value, places = Decimal(conversions.number(value)), 6 if precision is None else int(precision or 0)
        if kind in "fF":
            sign = "+" if "+" in flags else " " if " " in flags else ""
            padding = f"<{sign}" if "-" in flags else sign + "0" * ("0" in flags and bool(width))
            with localcontext(rounding=ROUND_HALF_UP):
                return format(value, f"{padding}{width}.{places}f")
        if (digits := places + 1 if kind in "eE" else places or 1) > _FLOAT_DIGITS:
            raise RowError(f"%{kind} is exact to {_FLOAT_DIGITS} digits only. Ask for fewer, or use %f.")
        value = value and Context(digits, ROUND_HALF_UP).plus(value)
    return f"%{flags}{width}{'' if precision is None else f'.{precision}'}{kind}" % (value,)


def _percent(pattern: str, values: Any) -> str:
    """Python's `pattern % values`, which would take decimals through a float, and cut them short for %d."""
    growth.check_format(pattern, values)
    given = list(values) if isinstance(values, tuple) else [values]
    kinds, places = _shape(pattern)
    is_single = len(given) == 1
    if not kinds or (kinds == "d" and is_single and type(given[0]) is int):
        return pattern % values  # type: ignore[no-any-return]
    if places and is_single and type(one := given[0]) is Decimal and one.adjusted() + places[0] < _FLOAT_DIGITS - 1:
        return pattern % one.quantize(places[1], ROUND_HALF_UP)

    def fill(found: re.Match[str]) -> str:
        name, flags, width, precision, kind = found.groups()
        if kind == "%":
            return kind
        if len(given) < (name is None) + (width, precision).count("*"):
            raise RowError("the format has more fields than values. Write %% for a percent sign.")
        width, precision = (str(given.pop(0)) if part == "*" else part for part in (width, precision))
        text = _percent_field(given.pop(0) if name is None else lookup(values, name), flags, width, precision, kind)
        return type(pattern)("%s") % text  # markup escapes what is put in it

    text = _PERCENT.sub(fill, pattern)
    if given and not isinstance(values, dict):
        raise RowError("the format has fewer fields than values. Add a field such as %s, or drop a value.")
    return type(pattern)(text)


@functools.lru_cache(maxsize=64)
def _shape(pattern: str) -> tuple[str, tuple[int, Decimal] | None]:
    """The kinds of its fields, text aside; and for a lone one such as %.2f, its places and their unit."""
    fields = [found for found in _PERCENT.findall(pattern) if found[4] not in ("s", "%")]
    kinds = "".join(field[4] or "?" for field in fields)
    if kinds == "f" and len(places := fields[0][3]) == 1 and places.isdigit():
        return kinds, (int(places), Decimal(f"1e-{places}"))
    return kinds, None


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
    if symbol == "%" and isinstance(left, str):
        return _percent(left, right)
    if symbol == "+" and type(left) is type(right) and isinstance(left, _SEQUENCES):
        growth.check_length(len(left) + len(right))
    elif isinstance(left, str | bytes) or isinstance(right, str | bytes):
        raise RowError(f"`{symbol}` needs numbers, and got text. Convert it first: `| number` or `| int`.")
    elif symbol == "*" and (isinstance(left, list | tuple) or isinstance(right, list | tuple)):
        raise RowError("`*` needs numbers, and got a list.")
    with localcontext(conversions.EXACT):
        result = _OPERATORS[symbol](left, right)
        # Decimals divide toward zero, and integers downward.
        if symbol in ("//", "%") and isinstance(result, Decimal) and (left < 0) != (right < 0) and left % right:
            result += -1 if symbol == "//" else right
        return conversions.whole(result)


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


def _sum(items: Any, attribute: Any = None, start: Any = 0) -> Any:
    with localcontext(conversions.EXACT):
        return sync_do_sum(ENV, items, attribute, start)


def _default(value: Any, default_value: Any = "", boolean: bool = False) -> Any:
    return default_value if isinstance(value, Missing) or (boolean and not value) else value


def _present(value: Any) -> Any:
    if value is OMIT:
        raise RowError("a value that is compared has none yet. Write `(page or 1)`.")
    if isinstance(value, Missing):
        raise RowError(f"there is no '{value.missing_name}' to compare. Check its spelling, or add `| default(0)`.")
    return value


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
    attribute, formatter = env.getattr, _Formatter(env)

    def method(value: Any, name: str) -> Any:
        if type(value) is str and name in ("format", "format_map"):
            return functools.partial(getattr(formatter, f"checked_{name}"), value)
        if isinstance(found := attribute(value, name), Missing):
            kind = "a missing value" if isinstance(value, Missing) else "this value"
            raise RowError(f"`{name}` cannot be used on {kind}. Use a filter, such as `| default('')` or `| string`.")
        return _bounded(found, functools.partial(growth.CHECKS[name], value)) if name in growth.CHECKS else found

    env.getattr = env.getitem = lookup
    env.intercepted_binops = frozenset(_OPERATORS)
    env.call_binop = _calculate
    env.intercepted_unops = frozenset("-")
    env.unop_table["-"] = lambda value: conversions.EXACT.minus(value) if isinstance(value, Decimal) else -value
    env.globals = {"omit": OMIT}
    lazy = ("map", "select", "reject", "selectattr", "rejectattr", "unique", "batch", "slice", "items")
    filters = env.filters | {name: _listed(env.filters[name]) for name in lazy} | conversions.FILTERS
    filters |= {name: _bounded(filters[name], check) for name, check in growth.CHECKS.items() if name in filters}
    filters |= {"join": _join, "sum": _sum}
    filters["format"] = lambda value, *given, **named: _percent(
        value if isinstance(value, str) else to_text(value), named or given
    )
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
        "_present": _present,
        "_concatenate": _concatenate,
        "_without_omitted": _without_omitted,
    }
    env.tests |= {"defined": lambda value: not isinstance(value, Missing)}
    env.tests |= {"undefined": lambda value: isinstance(value, Missing)}
    return env  # type: ignore[no-any-return]


ENV = _make_environment()
