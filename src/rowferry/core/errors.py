"""The errors that users see. Each message says where, why and what to do."""

from collections.abc import Iterable


class RowferryError(Exception):
    """The base of every error that rowferry raises on purpose."""


class JobError(RowferryError):
    """The job, or the way it was asked for, is wrong. Nothing was sent."""


class InputError(RowferryError):
    """The input cannot be used as it is. Nothing was sent."""


class RowError(RowferryError):
    """One row cannot be turned into a request or an output row."""


class ReadError(RowferryError):
    """One partition cannot be read. The others go on."""


class Halt(RowferryError):
    """The run cannot go on for now. It can be resumed."""


class StaleOwner(RowferryError):
    """Another owner has taken this lane, so this one may no longer write."""


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the known name closest to `name`, or nothing."""
    import difflib

    by_folded = {other.casefold(): other for other in known}
    matches = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.5)
    return f" Did you mean '{by_folded[matches[0]]}'?" if matches else ""


def missing_extra(feature: str, extra: str) -> JobError:
    return JobError(f"{feature} needs the '{extra}' extra. Install it with: pip install 'rowferry[{extra}]'")


class Question(JobError):
    """A doubt that only the user can decide."""


def asking(seen: str, answers: dict[str, str]) -> Question:
    """What was seen, and for each reading of it the way to go on."""
    width = max(map(len, answers))
    lines = [f"  {answer:{width}}  {reading}" for answer, reading in answers.items()]
    return Question("\n".join([seen, "Nothing was sent or written. To go on:", *lines]))


def together(questions: list[Question]) -> Question:
    """An option answers every question that offers it, so none may be hidden behind another."""
    texts = list(dict.fromkeys(map(str, questions)))
    if len(texts) > 1:
        texts.append("An option answers every question that offers it. --keep-state and --reread go together.")
    return Question("\n\n".join(texts))


def damaged(path: object, why: object) -> JobError:
    return JobError(
        f"{path} is damaged ({why}). Restore it from a backup. To start afresh, knowing that rows may then be sent or "
        "read again, run `rowferry state JOB --reset`."
    )
