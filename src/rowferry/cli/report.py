"""`rowferry report`: one HTML page, with no script and no outside request. report.html is its template."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from importlib.resources import files
from pathlib import Path

import jinja2
import msgspec
from msgspec import Struct

from rowferry.cli.terminal import duration, printable
from rowferry.core.rows import FAILED, UNKNOWN, Verdict
from rowferry.core.tally import Cause, cause_of
from rowferry.core.times import from_epoch
from rowferry.core.values import Record, from_json, to_text
from rowferry.run.export import Standings
from rowferry.run.locate import Located
from rowferry.run.monitor import Sample
from rowferry.run.status import latest_run_of, status
from rowferry.state.disk import replace_file
from rowferry.state.runs import Run

MAX_SPANS = 400
SHOWN_ROWS = 25
SHOWN_COLUMNS = 20
SHOWN_CHARS = 200
SHORT_SECONDS = 0.5
"""A shorter sample, as at a run's end, would plot as a spike, so it joins the one before."""
GAP_SECONDS = 0.1


class _Span(Struct):
    """Neighbouring samples, added up."""

    seconds: float
    rows: int
    requests: int
    throttled: int
    busy_seconds: float
    resumed: bool

    def absorb(self, other: "_Span") -> "_Span":
        for name in ("seconds", "rows", "requests", "throttled", "busy_seconds"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.resumed |= other.resumed
        return self


class _Plot(Struct):
    title: str
    note: str
    top: float
    path: str
    """In a box of 100 by 100."""


class _Group(Struct):
    cause: Cause
    rows: list[tuple[int, str, Record]] = []

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for *_, row in self.rows for name in row))[:SHOWN_COLUMNS]


def _samples(timeline: Path) -> Iterator[Sample]:
    decode = msgspec.json.Decoder(Sample).decode
    with suppress(FileNotFoundError), timeline.open("rb") as file:
        for line in file:
            with suppress(msgspec.DecodeError):  # a crash may tear a line
                if (sample := decode(line)).seconds > 0:
                    yield sample


def _spans(timeline: Path) -> list[_Span]:
    """The time that the run spent running, in at most MAX_SPANS spans. They double in length as it grows."""
    spans: list[_Span] = []
    width, ended = 0.0, math.inf
    for sample in _samples(timeline):
        resumed, ended = sample.at - sample.seconds - ended > GAP_SECONDS, sample.at
        busy = (sample.latency_seconds or 0) * sample.requests
        span = _Span(sample.seconds, sample.rows, sample.requests, sample.throttled, busy, resumed)
        if spans and (spans[-1].seconds < width or (span.seconds < SHORT_SECONDS and not resumed)):
            spans[-1].absorb(span)
            continue
        if len(spans) == MAX_SPANS:
            spans = [first.absorb(second) for first, second in zip(spans[::2], spans[1::2], strict=True)]
            width = sum(each.seconds for each in spans) / len(spans)
        spans.append(span)
    return spans


def _plot(title: str, note: str, spans: list[_Span], edges: list[float], of: Callable[[_Span], float]) -> _Plot:
    values = [max(of(span), 0) for span in spans]
    scale = 10 ** math.floor(math.log10(most := max(values) or 1))
    top = next(step * scale for step in (1, 2, 3, 4, 6, 8, 10, 20) if step * scale >= most)
    steps = "".join(f"V{100 - 100 * value / top:.1f}H{edge:.2f}" for value, edge in zip(values, edges[1:], strict=True))
    return _Plot(title, note, top, f"M0 100{steps}V100")


def _timeline(spans: list[_Span]) -> dict[str, object]:
    total = _Span(0, 0, 0, 0, 0, False)
    ends = [total.absorb(span).seconds for span in spans]
    edges = [0, *(100 * end / total.seconds for end in ends)]
    plots = []
    if spans:
        note = f"{total.rows / total.seconds:,.1f} on average"
        plots.append(_plot("Rows a second", note, spans, edges, lambda span: span.rows / span.seconds))
    if total.requests:
        note = f"{1000 * total.busy_seconds / total.requests:,.1f} on average"
        plots.append(_plot("Latency, ms", note, spans, edges, lambda s: 1000 * s.busy_seconds / (s.requests or 1)))
        note = f"{total.throttled:,} of {total.requests:,} requests"
        plots.append(_plot("Throttled a second", note, spans, edges, lambda span: span.throttled / span.seconds))
    resumes = [edge for edge, span in zip(edges, spans, strict=False) if span.resumed]
    return {"plots": plots, "resumes": resumes, "seconds": total.seconds}


def _cut(value: object, most: int = SHOWN_CHARS) -> str:
    text = to_text(value)
    return printable(text if len(text) <= most else f"{text[:most]}…")


def _groups(located: Located, run: Run | None, causes: list[Cause]) -> list[_Group]:
    """An earlier run's rows are shown while they are still its own: a later run may have sent them since."""
    groups = {cause_of(Verdict(c.outcome, c.classification, c.error, c.status_code)): _Group(c) for c in causes}
    others = {group.cause.outcome: group for group in groups.values() if group.cause.classification == "other"}
    wanted = {cause.outcome for cause in causes} & {FAILED, UNKNOWN}
    if not (located.space and run and wanted):
        return list(groups.values())
    with closing(Standings(located.space, wanted)) as standings:
        for found in (each for each in standings if each.run == run.number):
            group = found.verdict and (groups.get(cause_of(found.verdict)) or others.get(found.verdict.outcome))
            if group and len(group.rows) < SHOWN_ROWS:
                cells = {_cut(name): _cut(value) for name, value in list(from_json(found.data).items())[:SHOWN_COLUMNS]}
                group.rows.append((found.number, found.error, cells))
    return list(groups.values())


def report(located: Located) -> Path:
    space, reference, summary = located.space, located.reference, status(located)
    run = latest_run_of(located)
    if run is None and space and reference:
        run = space.store.run_named(reference.run_id)
    if reference:
        directory, job_name, run_id, created_at = (
            reference.directory,
            reference.job_name,
            reference.run_id,
            reference.created_at,
        )
    else:
        assert space and run
        directory, job_name, run_id, created_at = (
            space.place_directory(run, None),
            space.job_name,
            run.id,
            run.created_at,
        )
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {
        "n": lambda number: f"{number:,}" if isinstance(number, int) else f"{number:,g}",
        "duration": lambda seconds: f"{seconds:.2g} s" if seconds < 10 else duration(seconds),
        "cut": _cut,
    }
    page = environment.from_string((files("rowferry.cli") / "report.html").read_text("utf-8")).render(
        job_name=job_name,
        run_id=run_id,
        started=from_epoch(created_at).strftime("%Y-%m-%d %H:%M UTC"),
        summary=summary,
        groups=_groups(located, run, summary.causes),
        **_timeline(_spans(directory.timeline)),
    )
    target = directory.path / "report.html"
    replace_file(target, page.encode(errors="replace"), durable=False)
    return target
