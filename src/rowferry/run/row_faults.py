"""For a rehearsal: the rows of a query that a run would fail as invalid, while it went on with the others."""

from rowferry.core.errors import InputError
from rowferry.core.rows import Block
from rowferry.core.secrets import Secrets
from rowferry.core.values import to_text
from rowferry.run.screen import LISTED_FAULTS
from rowferry.run.wording import count_of_rows


class RowFaults:
    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._count = 0
        self._listed: list[str] = []

    def note(self, block: Block) -> None:
        if not block.histories:
            return
        for row in block.rows():
            verdict = row.history.verdict
            if verdict is None or verdict.classification != "invalid_row":
                continue
            self._count += 1
            if self._count <= LISTED_FAULTS:
                self._listed.append(f"{self._secrets.mask(to_text(row.data))[:100]}: {verdict.error}")

    def report(self) -> None:
        if not self._count:
            return
        lines = [f"`run` would fail {count_of_rows(self._count, 'invalid')}, and go on with the rest.", *self._listed]
        if more := self._count - len(self._listed):
            lines.append(f"and {more:,} more")
        raise InputError("\n  ".join(lines) + "\nCorrect the rows, the query or the job.")
