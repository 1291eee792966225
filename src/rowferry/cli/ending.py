"""How a run stands, in words: the accounting, errors by cause, and the next command to type."""

import os
import sys
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import click

from rowferry.cli.progress import counts
from rowferry.cli.terminal import COLOURS, printable
from rowferry.core.tally import Cause
from rowferry.run.summary import Summary
from rowferry.run.wording import count_of_rows, for_shell, short

SHOWN_CAUSES = 8
_HEADLINES = {
    "running": "Running",
    "interrupted": "Interrupted",
    "stopped": "Stopped",
    "forced": "Forced to stop",
    "halted": "Halted",
    "completed": "Done",
    "completed_with_failures": "Done, with rows to look at",
}


class Subject(NamedTuple):
    job_file: Path | None
    sends: bool
    was_trial: bool = False


def exit_code(summary: Summary) -> int:
    if summary.state == "halted":
        return 3
    return 1 if summary.failed or summary.unknown else 0


def describe(summary: Summary, subject: Subject | None, verbose: bool = False, to_stdout: bool = False) -> None:
    """With no `subject` it is an earlier run, for which there is nothing to type."""
    stream = sys.stdout if to_stdout else sys.stderr
    coloured = stream.isatty() and not os.environ.get("NO_COLOR")

    def styled(text: str, outcome: str) -> str:
        return click.style(text, fg=COLOURS[outcome]) if coloured else text

    tally = ", ".join(
        styled(text, name)
        for name, text in counts(summary, ("failed", "unknown", "skipped", "dropped", "replaced", "unprocessed"))
    )
    lines = [f"{_HEADLINES[summary.state]}. {count_of_rows(summary.input_total)}: {tally}."]
    if summary.halt_reason:
        lines.append(printable(f"Why: {summary.halt_reason}"))
    for name, read in summary.streams.items():
        if len(summary.streams) > 1 or read.status != "COMPLETE":
            left = f", {read.partitions_left:,} partitions left" if read.partitions_left else ""
            lines.append(printable(f"  {name}: {read.status}, {read.records:,} records{left}"))
            lines += [textwrap.indent(printable(error), "    ") for error in read.errors]
    causes = summary.causes if verbose else summary.causes[:SHOWN_CAUSES]
    for cause in causes:
        lines.append(f"  {styled(f'{cause.count:,} {cause.outcome}', cause.outcome)}{_where(cause)}")
        lines.append(f"    {_one_line(cause.error, verbose)}")
    if more := len(summary.causes) - len(causes):
        lines.append(f"  and {more} more causes: `rowferry report` shows them all")
    lines.append(f"Run directory: {short(summary.run_directory)}")
    if subject and (steps := _next_steps(summary, subject)):
        width = max(len(command) for command, _ in steps)
        lines += ["Next:", *(f"  {command:{width}}  # {why}" for command, why in steps)]
    with suppress(OSError):
        print("\n".join(lines), file=stream, flush=True)


def _where(cause: Cause) -> str:
    status = f", HTTP {cause.status_code}" if cause.status_code else ""
    numbers = sorted(cause.rows)[:5]
    if not numbers:
        return status
    more = ", ..." if cause.count > len(numbers) else ""
    return f"{status} ({'rows' if cause.count > 1 else 'row'} {', '.join(map(str, numbers))}{more})"


def _one_line(error: str, verbose: bool) -> str:
    text = printable(" ".join(error.split()))
    return text if verbose or len(text) <= 300 else f"{text[:150]} ... {text[-145:]}"


def _may_need_an_edit(summary: Summary, subject: Subject) -> bool:
    is_halted_pull = summary.state == "halted" and bool(summary.streams) and not subject.sends
    return is_halted_pull or any(read.errors for read in summary.streams.values())


def _next_steps(summary: Summary, subject: Subject) -> list[tuple[str, str]]:
    """Each names the job, so that it still means this one when another has run since."""
    named = for_shell(short(subject.job_file or summary.run_directory))
    steps = []
    if summary.stopped_early and subject.was_trial:  # unlike `resume`, it asks if the credentials are others then
        steps.append((f"rowferry run {named}", "send the rest"))
    elif summary.stopped_early and subject.job_file and _may_need_an_edit(summary, subject):
        # The fault may be in the job, and `resume` refuses one that has been corrected.
        steps.append((f"rowferry run {named}", "try again, once the cause is corrected"))
    elif summary.stopped_early:
        steps.append((f"rowferry resume {named}", "go on from here"))
    if summary.failed and summary.state != "running":
        steps.append((f"rowferry export {named} --only failed -o failed.csv", "the failed rows, to correct"))
        if subject.sends and subject.job_file and not summary.stopped_early and len(summary.streams) < 2:
            steps.append((f"rowferry run {named} --input failed.csv", "send the corrected rows"))
        if subject.sends:
            steps.append((f"rowferry resume {named} --retry failed", "or send them again as they are"))
        elif summary.streams:
            steps.append((f"rowferry run {named} --reread", "read them again, once the job is corrected"))
    if summary.unknown and summary.state != "running":
        steps.append((f"rowferry export {named} --only unknown -o unknown.csv", "check whether the server has these"))
        steps.append((f"rowferry resume {named} --retry unknown", "send them again; any that it has may be doubled"))
    return steps
