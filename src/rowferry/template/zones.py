"""Time zones by their IANA names, and what a clock on the wall means in one."""

from datetime import UTC, datetime, tzinfo
from functools import lru_cache
from typing import Any

from rowferry.core.errors import RowError, nearest
from rowferry.core.secrets import QUOTED_CHARACTERS


def zone_named(name: Any) -> tzinfo:
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError  # slow to import, and seldom needed

    try:
        return ZoneInfo(str(name))
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise RowError(_no_such_zone(str(name)[:QUOTED_CHARACTERS])) from None


@lru_cache(maxsize=100)  # listing the zones is slow, and every row may hold the same wrong name
def _no_such_zone(name: str) -> str:
    from zoneinfo import available_timezones

    known = sorted(available_timezones())
    if not known:
        return f"the time zone '{name}' cannot be looked up: this system has none. Run `pip install tzdata`."
    return f"there is no time zone '{name}'.{nearest(name, known)} Use an IANA name, such as 'Europe/Paris'."


def in_zone(moment: datetime, zone: tzinfo) -> datetime:
    """A moment with no zone is read in this one. Of two that the clocks show alike, it is the first."""
    if moment.tzinfo:
        return moment.astimezone(zone)
    local = moment.replace(tzinfo=zone)
    if local.astimezone(UTC).astimezone(zone).replace(tzinfo=None) != moment:
        raise RowError(f"{moment} does not exist in {zone}, where the clocks skip it. Correct the time, or the zone.")
    return local


def start_of_day(midnight: datetime, zone: tzinfo) -> datetime:
    """It is later than midnight where the clocks skip that."""
    return midnight.replace(tzinfo=zone).astimezone(UTC).astimezone(zone)
