"""Tells two outlines of a job apart, in words."""

from msgspec.structs import replace

from rowferry.job.job import Job
from rowferry.job.outline import Value, digest

Values = dict[str, Value]
SHOWN_CHANGES = 6
SHOWN_CHARACTERS = 200


def for_storing(values: Values, job: Job, salt: str, below: str = "") -> Values:
    """By their places under `below`, and with nothing in them that may be a secret."""
    stored = {}
    for place, value in values.items():
        shown = job.secrets.mask(value.shown)[:SHOWN_CHARACTERS]
        if ".airbyte.config." in place:  # only the connector knows which of these are secret
            env = {name: digest([salt, each]) for name, each in value.env.items()}
            value, shown = Value(digest([salt, value.resolved]), digest([salt, value.written]), env, ""), ""
        stored[place.removeprefix(below)] = replace(value, shown=shown)
    return stored


def changed_places(old: Values, new: Values) -> list[str]:
    return [
        place for place in {**old, **new} if place not in old or place not in new or not new[place].is_same(old[place])
    ]


def changed_env(old: Values, new: Values) -> list[str]:
    """The `env` names whose values differ, in values that are written as they were."""
    names = []
    for place in old.keys() & new.keys():
        if old[place].written == new[place].written:
            names += [name for name, value in new[place].env.items() if old[place].env.get(name, value) != value]
    return sorted(set(names))


def in_words(old: Values, new: Values, places: list[str], below: str = "") -> str:
    lines = [f"  {below}{place}: {_change(old.get(place), new.get(place))}" for place in places[:SHOWN_CHANGES]]
    if more := len(places[SHOWN_CHANGES:]):
        lines.append(f"  and {more} more")
    return "\n".join(lines)


def _change(old: Value | None, new: Value | None) -> str:
    if old is None:
        return f"new, as {new.shown}" if new and new.shown else "new"
    if new is None:
        return f"removed; it was {old.shown}" if old.shown else "removed"
    if old.shown != new.shown:
        return f"was {old.shown}, now {new.shown}"
    names = changed_env({"": old}, {"": new})
    return f"env.{names[0]} has another value" if names else "it has another value"
