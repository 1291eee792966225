"""A sent row's line in the output, and what is kept of its answer so that the line can be built again.

A wrong path gives an empty column and no error, and the id that it should have held may exist nowhere else. So answers
are kept until each column that reads a reply has had a value, which *proves* it.
"""

from collections.abc import Collection
from contextlib import suppress

from rowferry.core.errors import RowError
from rowferry.core.rows import Row
from rowferry.core.values import OMIT, Missing, from_json, to_json
from rowferry.core.wire import Reply
from rowferry.http.kept import harmless_headers
from rowferry.http.reply import HeaderNames, fill_names, links_of
from rowferry.job.job import Job
from rowferry.template.expression import Names

SHARED_BYTES = 1000
"""Each row of a batch keeps its own `result`, and only such small parts of the body that they share."""
SHOWN_CHARACTERS = 400


def names_of(row: Row) -> Names:
    return {"row": row.data, "row_number": row.number, "key": row.key, "stream": row.stream}


def placeholder(row: Row, job: Job) -> bytes:
    """With `keep_input`, the output row of a row that has no reply."""
    values, names = dict(row.data), names_of(row)
    for name, evaluate in job.columns.items():
        values[name] = None
        if name in job.row_columns:
            with suppress(RowError):
                values[name] = None if (value := evaluate(names)) is OMIT else value
    return to_json(values)


class Columns:
    def __init__(self, job: Job, proven: Collection[str]) -> None:
        """`proven` holds the ids of the columns that have had a value in this job."""
        self._job = job
        self._keeps_input = not job.columns or bool(job.spec.output and job.spec.output.keep_input)
        self.unproven = [name for name in job.reply_columns if job.column_id(name) not in proven]

    @property
    def has_proved_none(self) -> bool:
        return len(self.unproven) == len(self._job.reply_columns)

    def line(self, names: Names) -> bytes:
        """Raises RowError if a column cannot be built."""
        values = dict(names["row"]) if self._keeps_input else {}
        for name, evaluate in self._job.columns.items():
            value = evaluate(names)
            values[name] = None if value is OMIT else value
        return to_json(values)

    def prove(self, names: Names) -> tuple[str, ...]:
        """The ids of the columns to which this answer is the first to give a value."""
        proved = []
        for name in self.unproven:
            with suppress(RowError):
                self._job.strict_columns[name](names)
                proved.append(name)
        self.unproven = [name for name in self.unproven if name not in proved]
        return tuple(map(self._job.column_id, proved))

    def complaint(self, answer: bytes) -> str:
        """About the columns that are unproven. `answer` is one that was kept."""
        places = " and ".join(f"output.columns.{name}" for name in self.unproven)
        names = self.restore(answer)
        example = to_json(next((names[name] for name in ("result", "body") if _has(names, name)), None)).decode()[
            :SHOWN_CHARACTERS
        ]
        return self._job.secrets.mask(
            f"no reply has had what {places} names. One was: {example}\n"
            "Correct the column and resume: the replies are kept, so every value is filled in, and no row is sent "
            "again. Only if it may really be missing, add `| default(none)`, which gives up the replies."
        )

    def keep(self, names: Names, reply: Reply | None, secret_names: Collection[str | None]) -> bytes:
        """All that a corrected column could read, less credentials."""
        if reply:
            fill_names(names, reply, {"headers", "body"} - names.keys())
        wanted = ("status", "headers", "body", "result", *self._job.step_names)
        kept = {name: names[name] for name in wanted if name not in secret_names and _has(names, name)}
        kept["headers"] = harmless_headers(kept.get("headers", {}))
        if self._job.spec.batch:
            kept = {name: value if name == "result" else _small_parts(value) for name, value in kept.items()}
        return self._job.secrets.conceal(to_json(kept).decode()).encode()

    def restore(self, answer: bytes) -> Names:
        names: Names = {name: Missing(name) for name in ("status", "body", "result", *self._job.step_names)}
        names |= from_json(self._job.secrets.reveal(answer.decode()))
        names["headers"] = HeaderNames(names["headers"])
        return names | {"links": links_of(names["headers"].get("link", "")), "now": self._job.started_at}


def _has(names: Names, name: str) -> bool:
    return name in names and not isinstance(names[name], Missing)


def _small_parts(value: object) -> object:
    if isinstance(value, dict):
        return {name: part for name, part in value.items() if not _is_large(part)}
    return None if _is_large(value) else value


def _is_large(value: object) -> bool:
    return (isinstance(value, list) and len(value) > SHARED_BYTES // 10) or len(to_json(value)) > SHARED_BYTES
