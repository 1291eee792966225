"""Makes each stream's screen, and holds what they share."""

from collections.abc import Callable, Iterable

from rowferry.core.rows import Result, Row
from rowferry.run.inputs import Inputs
from rowferry.run.keyed_screen import KeyedScreen
from rowferry.run.load_screen import LoadScreen
from rowferry.run.met import Met
from rowferry.run.output_state import OutputState
from rowferry.run.recall import Recall
from rowferry.run.screen import Screen
from rowferry.run.send_screen import KeylessScreen, SendScreen


class Screens:
    def __init__(
        self,
        inputs: Inputs,
        recall: Recall,
        outputs: OutputState | None = None,
        on_export: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_export` hears that the rows for a file or table come from an export."""
        self._job = job = inputs.job
        self.recall = recall
        self._met = Met() if job.steps and job.keyed else None
        strict = inputs.whole and not recall.run.answers.skip_invalid
        numbered = inputs.whole and len(job.streams) == 1
        self._by_stream: dict[str, Screen] = {}
        for plan in job.streams:
            screen: Screen
            if not job.steps:
                screen = LoadScreen(job, plan, recall, outputs, on_export, strict=strict, numbered=numbered)
            elif self._met:
                screen = KeyedScreen(job, plan, recall, self._met, strict=strict, numbered=numbered)
            else:
                screen = KeylessScreen(job, plan, recall, strict=strict, numbered=numbered)
            self._by_stream[plan.name] = screen

    def of(self, stream: str) -> Screen:
        return self._by_stream[self._job.plan_of(stream).name]

    def meet_again(self, taken_in: Iterable[Iterable[Row | Result]]) -> None:
        """Starts from just these rows of the run: those in the spool, and results that the store's tables lack."""
        self.recall.twins.close()
        if self._met:
            self._met.forget()
        screen = self.of(self._job.streams[0].name)
        if isinstance(screen, SendScreen):
            for rows in taken_in:
                screen.meet_again(rows)

    def close(self) -> None:
        self.recall.close()
        if self._met:
            self._met.close()
