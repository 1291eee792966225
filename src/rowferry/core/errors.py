"""The errors that users see. Each message says where, why and what to do."""

import re
from collections.abc import Iterable

_WORD = re.compile(r"[^\W\d_]+|\d+")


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
    """A sentence that suggests the known name of which `name` may be a misspelling, or nothing.

    A name with another word in it means something else, however alike they look: `hmac_sha256` is not `sha256`.
    """
    import difflib

    by_folded = {other.casefold(): other for other in known if _may_misspell(name, other)}
    matches = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=0)
    return f" Did you mean '{by_folded[matches[0]]}'?" if matches else ""


def _may_misspell(name: str, other: str) -> bool:
    words, others = _WORD.findall(name.casefold()), _WORD.findall(other.casefold())
    if "".join(words) == "".join(others):
        return True
    return len(words) == len(others) and all(map(_is_same_word, words, others))


def _is_same_word(word: str, other: str) -> bool:
    import difflib

    if word.isdecimal() or other.isdecimal():
        return word == other
    stem = word.removesuffix("s")
    if len(stem) >= 3 and other.startswith(stem):  # `secs` for `seconds`
        return True
    if sorted(word) == sorted(other):
        return True
    if word[0] != other[0]:  # A prefix may reverse the meaning, as in `decode` and `encode`.
        return len(word) > 3 and (word[1:] in (other, other[1:]) or word == other[1:])
    return difflib.SequenceMatcher(None, word, other).ratio() >= 0.8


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
