"""The template filters that convert values. Each is exact, and refuses what it cannot be sure of."""

import hashlib
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_UP, Context, Decimal
from typing import Any

import msgspec

from rowferry.core import values
from rowferry.core.errors import RowError
from rowferry.core.json_limits import TOO_DEEP, is_too_deep
from rowferry.core.secrets import QUOTED_CHARACTERS
from rowferry.core.times import EPOCH, parse_time
from rowferry.core.values import to_text
from rowferry.template.zones import in_zone, start_of_day, zone_named

EXACT = Context(prec=200, Emax=1000, Emin=-1000)
MAX_DIGITS = 200

_PLAIN = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?")
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?:[0-9]*|[1-9][0-9]{{0,2}}(?P<group>[{other} '\u2019\u00a0\u202f])"
        r"(?:(?:[0-9]{3}(?P=group))*|(?<=,)(?<![0-9]{3},)(?:[0-9]{2},)+)[0-9]{3})"  # or India's 1,23,456
        rf"(?:[{mark}][0-9]+)?(?<=[0-9])(?P<exponent>[eE][+-]?[0-9]{{1,3}})?"
    )
    for mark, other in ((".", ","), (",", "."))
}
_BOOLS = dict.fromkeys(("true", "yes", "y", "t", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "n", "f", "off", "0"), False
)
_SPELLED_DATES = "%Y/%m/%d;%Y.%m.%d;%Y-%m-%d;%d.%m.%Y;%d %B %Y;%d %b %Y;%d-%b-%Y;%B %d, %Y;%b %d, %Y"
_ISO_TIME = re.compile(r"[\d-]{10}[Tt ]\d\d(?::?\d\d(?::?\d\d(?:[.,]\d+)?)?)?(?:(?P<gap> )?(?:Z|[+-][\d:]+))?")
_DAY_COUNT = re.compile(r"[1-6][0-9]{4}(\.[0-9]+)?")
_OTHER_DATE = re.compile(rf"{_DAY_COUNT.pattern}|(19|20)\d\d((0[1-9]|1[0-2])([0-2]\d|3[01])?)?")


def _refuse(value: Any, what: str, advice: str = "Correct the value.") -> RowError:
    text = to_text(value)
    if not text.strip():
        return RowError(f"an empty value is not {what}. Fill it in, or add `if row.COLUMN != '' else omit`.")
    return RowError(f"'{text[:QUOTED_CHARACTERS]}' is not {what}. {advice}")


def _read_number(text: str, mark: str) -> Decimal | None:
    found = _NUMBER[mark].fullmatch(text)
    if found is None:
        return None
    return Decimal((text.replace(found["group"], "") if found["group"] else text).replace(mark, "."))


def number(value: Any, decimal: str | None = None) -> int | Decimal:
    if type(value) is not str:
        if isinstance(value, int | Decimal) and not isinstance(value, bool):
            return value
        raise _refuse(value, "a number")
    if len(value) > MAX_DIGITS:
        raise _refuse(value, f"a number of {MAX_DIGITS} digits or fewer")
    if decimal != "," and (plain := _PLAIN.fullmatch(value)):
        return values.exact_number(value) if plain[1] else int(value)
    if decimal not in (None, ".", ","):
        raise RowError("the decimal mark must be '.' or ','. For a fallback, write `(row.COLUMN or 0) | int`.")
    text = value.strip().replace("\u2212", "-")
    readings = {_read_number(text, mark) for mark in decimal or ".,"} - {None}
    if len(readings) > 1 and "," in text:
        advice = "Say which mark is the decimal one: number(decimal='.') or number(decimal=',')."
        raise _refuse(value, "one certain number", advice)
    result = _read_number(text, decimal or ".") if len(readings) > 1 else next(iter(readings), None)
    if result is None:
        raise _refuse(value, "a number")
    return int(result) if result.as_tuple().exponent == 0 else result


def whole(value: Any) -> Any:
    """A decimal with nothing after the point, as an integer. Anything else, as it is."""
    if not isinstance(value, Decimal) or value != value.to_integral_value():
        return value
    if value and value.adjusted() >= MAX_DIGITS:  # it may have been rounded, and 1e999999 would take a minute
        raise OverflowError
    return int(value)


def to_int(value: Any, decimal: str | None = None) -> int:
    if type(value) is str:
        if value.isascii() and value.isdigit() and len(value) <= MAX_DIGITS:
            return int(value)
        if decimal is None and re.fullmatch(r"\s*[+-]?[1-9]\d{0,2}[.,]\d{3}\s*", value):
            advice = "Say which mark is the decimal one: int(decimal='.') or int(decimal=',')."
            raise _refuse(value, "one certain number", advice)
        if re.search(r"\d[eE]\+\d", value):
            raise _refuse(value, "exact", "A spreadsheet has rounded it: save that column as text.")
    exact = number(value, decimal)
    result = whole(exact) if Decimal(exact).adjusted() < MAX_DIGITS else exact
    if not isinstance(result, int):
        raise _refuse(value, "a whole number", "Use `number`, or `number | round`.")
    return result


def rounded(value: Any, precision: int = 0, method: str = "common") -> Any:
    rounding = {"common": ROUND_HALF_UP, "ceil": ROUND_CEILING, "floor": ROUND_FLOOR}[method]
    result = Decimal(number(value)).quantize(Decimal(1).scaleb(-precision), rounding, EXACT)
    return result if precision > 0 else int(result)


def to_bool(value: Any) -> bool:
    result = _BOOLS.get(to_text(value).strip().lower())
    if result is None:
        raise _refuse(value, "true or false")
    return result


def _try_format(text: str, pattern: str) -> datetime | None:
    try:
        return datetime.strptime(text, pattern)
    except ValueError:
        return None


def date(value: Any, format: str | None = None, zone: str | None = None) -> str:
    """The date, with its time if it has one, in ISO 8601. `format` says how the value is written."""
    text = _iso_text(value, format)
    if zone is None:
        return text
    place = zone_named(zone)
    if _is_day(text):
        return text
    moment = datetime.fromisoformat(text)
    if format and "%Z" in format and not moment.tzinfo and not parse_time(to_text(value).strip()):
        moment = moment.replace(tzinfo=UTC)  # strptime drops the name, and only UTC and GMT are let through
    return in_zone(moment, place).isoformat()


def _is_day(iso_text: str) -> bool:
    return len(iso_text) <= len("2024-03-10")


def _iso_text(value: Any, format: str | None) -> str:
    text = to_text(value).strip()
    if format is not None and (moment := _try_format(text, format)):
        if "%Z" in format and not moment.tzinfo and not re.search(r"(UTC|GMT)(?![+-])", text, re.I):
            raise _refuse(value, "in a certain zone", "Replace the zone's name with its offset, and read that with %z.")
        has_time = re.search("%[HIMSXcf]", format)
        return moment.isoformat() if has_time else moment.date().isoformat()
    if moment := parse_time(text):  # a spreadsheet's date cell arrives as ISO, whatever it looked like
        if len(text) <= 10 or text[4] != "-":
            return text if text[4] == "-" else moment.isoformat()
        if found := _ISO_TIME.fullmatch(text):  # Python also reads the zone of 2024-03-10+01:00 as a time
            if found["gap"]:
                text = text[: found.start("gap")] + moment.isoformat(timespec="seconds")[19:]
            return text.replace(" ", "T", 1)
    if _DAY_COUNT.fullmatch(text):
        raise _refuse(value, "a date", "If it is a spreadsheet's count of days, format that column as dates.")
    if format is not None:
        raise _refuse(value, f"a date written as {format}")
    for pattern in _SPELLED_DATES.split(";"):
        if moment := _try_format(text, pattern):
            return moment.date().isoformat()
    raise _refuse(value, "a date that reads only one way", "Give its format: date('%d/%m/%Y') or date('%m/%d/%Y').")


def _seconds(value: Any) -> int | Decimal:
    """A number as epoch seconds, unless it may well be a date of another kind."""
    seconds = number(value)
    if not -(10**11) < seconds < 10**11:
        advice = "For milliseconds, write `(row.COLUMN | int // 1000)`; for a date, give its format with date(FORMAT)."
        raise _refuse(value, "a time in epoch seconds", advice)
    if 0 < seconds < 10**8 and (isinstance(value, str) or _OTHER_DATE.fullmatch(str(value))):
        advice = "Give its format, as in date('%Y%m%d'), or format a spreadsheet's count of days as dates."
        raise _refuse(value, "one certain time", f"{advice} Text that holds epoch seconds needs `| int` first.")
    return seconds


def _is_count(value: Any) -> bool:
    return not isinstance(value, str) or bool(_PLAIN.fullmatch(value))


def _instant_in(value: Any, zone: str) -> datetime:
    place = zone_named(zone)
    if _is_count(value):
        return in_zone(_instant(value), place)
    text = date(value)
    if _is_day(text):
        return start_of_day(datetime.fromisoformat(text), place)
    return in_zone(datetime.fromisoformat(text), place)


def _instant(value: Any) -> datetime:
    if _is_count(value):
        return EPOCH + timedelta(microseconds=int(EXACT.multiply(_seconds(value), 10**6).to_integral(ROUND_FLOOR)))
    moment = parse_time(date(value))
    assert moment is not None
    return moment


def epoch(value: Any) -> int:
    if isinstance(value, int) and not isinstance(value, bool):
        return int(_seconds(value))
    return (_instant(value) - EPOCH) // timedelta(seconds=1)


def strftime(value: Any, format: str, zone: str | None = None) -> str:
    moment = _instant(value) if zone is None else _instant_in(value, zone)
    if "%s" in format:  # the system would count from the machine's own zone
        seconds = (moment - EPOCH) // timedelta(seconds=1)
        format = "%%".join(part.replace("%s", str(seconds)) for part in format.split("%%"))
    return moment.strftime(format)


def _size(value: Any, binary: bool = False) -> str:
    count, base = number(value), 1024 if binary else 1000
    if count < base:
        return "1 Byte" if count == 1 else f"{int(count)} Bytes"
    power = next((power for power in range(1, 8) if count < base ** (power + 1)), 8)
    unit = "KMGTPEZY"[power - 1] + "iB" if binary else "kMGTPEZY"[power - 1] + "B"
    return f"{rounded(EXACT.divide(count, base**power), 1)} {unit}"


def split(value: Any, separator: str = ",") -> list[str]:
    return [part for piece in to_text(value).split(separator) if (part := piece.strip())]


def keyed_rows(value: Any, name: str = "id") -> list[Any]:
    """An object whose keys are ids, as a list of rows that each hold their key under `name`."""
    if not isinstance(value, dict):
        return list(value)  # some servers write an empty object as []
    return [{name: key} | (row if isinstance(row, dict) else {"value": row}) for key, row in value.items()]


def from_json(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        parsed = values.from_json(value)
        if not is_too_deep(value.encode()):
            return parsed
    except msgspec.DecodeError as error:
        raise _refuse(value, "JSON", f"{error}.") from None
    except RecursionError:
        pass
    raise RowError(f"the JSON is {TOO_DEEP}. Flatten it, or leave it as text.")


FILTERS: dict[str, Callable[..., Any]] = {
    "int": to_int,
    "number": number,
    "float": number,
    "round": rounded,
    "abs": lambda value: abs(exact) if isinstance(exact := number(value), int) else EXACT.abs(exact),
    "filesizeformat": _size,
    "bool": to_bool,
    "date": date,
    "epoch": epoch,
    "strftime": strftime,
    "split": split,
    "keyed_rows": keyed_rows,
    "from_json": from_json,
    "string": to_text,
    "md5": lambda value: hashlib.md5(to_text(value).encode(), usedforsecurity=False).hexdigest(),
    "sha256": lambda value: hashlib.sha256(to_text(value).encode()).hexdigest(),
}
