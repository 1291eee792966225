"""The commands that make and review runs. Each imports what it needs when it runs, to keep start-up short."""

import gc
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rowferry.cli.parameters import PATH, input_option, job_argument, json_option, load
from rowferry.cli.terminal import print_json, printable, say
from rowferry.core.errors import RowferryError
from rowferry.run.wording import count_of_rows, short

if TYPE_CHECKING:
    from rowferry.job.job import Job
    from rowferry.run.options import Options
    from rowferry.run.summary import Summary

DEFAULT_LANES = 4

_job_or_run = click.argument("named", metavar="[JOB|RUN_DIR]", required=False, type=PATH)
_concurrency = click.option("--concurrency", type=click.IntRange(1, 1000), help="Override execution.concurrency.")
_verbose = click.option("--verbose", "-v", is_flag=True, help="Show every attempt that fails, and every cause in full.")


def _cluster_session(*parts: Any) -> Any:
    from rowferry.cluster.credentials import refuse_stored_credentials
    from rowferry.cluster.session import ClusterSession

    refuse_stored_credentials(parts[0].job)
    return ClusterSession(*parts)


def _carry_out(
    job: "Job", options: "Options", work: Callable[[], Coroutine[Any, Any, "Summary"]], as_json: bool, verbose: bool
) -> None:
    from rowferry.cli.ending import Subject, describe, exit_code
    from rowferry.cli.progress import Display
    from rowferry.cli.sequences import advise_on_sequences
    from rowferry.cli.signals import Signals
    from rowferry.run.loop import run_to_end

    if as_json and job.spec.output and job.spec.output.file == "-":
        raise click.UsageError(
            "The job writes its rows to standard output, so --json cannot. Use `status --json` after."
        )
    display = Display(options.concurrency or job.spec.execution.concurrency, verbose)
    signals = Signals(options.stop, display.notice)
    options.on_progress, options.on_message = display.update, display.message
    options.on_trouble = display.message if verbose else None
    options.on_start = lambda session: setattr(signals, "directory", session.directory)
    options.cluster_session = _cluster_session
    gc.freeze()
    with signals.handled():
        with display.shown():
            summary = run_to_end(work())
        was_trial = options.limit is not None and not options.stand_in.file
        describe(summary, Subject(job.path, bool(job.steps), was_trial), verbose)
        advise_on_sequences(job, summary)
        if as_json:
            print_json(summary)
    sys.exit(signals.exit_code or exit_code(summary))


@click.command()
@job_argument
@click.option("--dry-run", is_flag=True, help="Print the exact requests, credentials masked, and send nothing.")
@click.option("--limit", type=click.IntRange(0), metavar="N", help="Send N more rows. A later run does the rest.")
@input_option
@click.option("--skip-invalid", is_flag=True, help="Fail the invalid rows and send the rest.")
@click.option("--skip-sent", is_flag=True, help="Skip rows that an earlier run sent, or may have.")
@click.option("--keep-state", is_flag=True, help="Answer a question: what the job remembers still holds.")
@click.option("--reread", is_flag=True, help="Forget the positions and read from the start. What was sent stays known.")
@click.option("--allow-deletes", is_flag=True, help="Let `output.mode: replace` empty a table.")
@click.option("--again", is_flag=True, help="Ignore what the job remembers, and send or read everything.")
@_concurrency
@click.option("--output-dir", type=PATH, help="Make the run directory here, not in .rowferry/runs.")
@click.option("--cluster", is_flag=True, help="Have workers do the work, through Temporal and PostgreSQL.")
@click.option(
    "--lanes", type=click.IntRange(1, 64), help="With --cluster, how many workers can share the run: 4 by default."
)
@json_option
@_verbose
def run(job_file: Path, dry_run: bool, input_file: str | None, as_json: bool, verbose: bool, **settings: Any) -> None:
    """Run a job, or continue its unfinished run."""
    from rowferry.run.inputs import StandIn
    from rowferry.run.options import Options, take_answers
    from rowferry.run.start import start

    answers = take_answers(settings)
    cluster, lanes = settings.pop("cluster"), settings.pop("lanes")
    if lanes and not cluster:
        raise click.UsageError("--lanes goes with --cluster.")
    job, options = load(job_file, cluster), Options(stand_in=StandIn(input_file), answers=answers, **settings)
    options.lanes = min(lanes or DEFAULT_LANES, options.concurrency or job.spec.execution.concurrency) if cluster else 0
    if not dry_run:
        _carry_out(job, options, lambda: start(job, options), as_json, verbose)
        return
    from rowferry.run import rehearse
    from rowferry.run.loop import run_to_end

    options.on_message = say
    show = (lambda text: click.echo(printable(text))) if sys.stdout.isatty() else print
    say(run_to_end(rehearse.dry_run(job, options, show)))


@click.command()
@_job_or_run
@click.option("--config", "job_file", type=PATH, metavar="JOB", help="The job file, if it has moved.")
@click.option("--retry", type=click.Choice(["failed", "unknown"]), multiple=True, help="Send these rows again.")
@_concurrency
@json_option
@_verbose
def resume(
    named: Path | None,
    job_file: Path | None,
    retry: tuple[str, ...],
    concurrency: int | None,
    as_json: bool,
    verbose: bool,
) -> None:
    """Go on with a job's latest run: by default that of the job which ran last under this folder."""
    from rowferry.run.locate import read_reference
    from rowferry.run.options import Options
    from rowferry.run.resume import resume

    reference = None if named and named.is_file() else read_reference(named)
    job_file = job_file or (reference.need_job_file() if reference else named)
    assert job_file is not None
    job = load(job_file, for_cluster=_is_on_cluster(reference.directory.path if reference else job_file))
    options = Options(concurrency=concurrency, retry=retry)
    _carry_out(job, options, lambda: resume(job, options, reference), as_json, verbose)


def _is_on_cluster(named: Path) -> bool:
    """Then the command needs no credentials. Whatever else is wrong, the resume itself will say."""
    from rowferry.run.faults import opening
    from rowferry.run.locate import locate

    with suppress(RowferryError), opening() as stack:
        space = locate(named, stack).space
        run = space and space.store.latest_run()
        return bool(run and run.lanes)
    return False


@click.command()
@_job_or_run
@json_option
@_verbose
def status(named: Path | None, as_json: bool, verbose: bool) -> None:
    """Show how a run stands, live or finished."""
    from rowferry.cli.ending import Subject, describe
    from rowferry.run.faults import opening
    from rowferry.run.locate import locate
    from rowferry.run.status import latest_run_of, status

    with opening() as stack:
        located = locate(named, stack)
        summary, run = status(located), latest_run_of(located)
    if as_json:
        print_json(summary)
    else:
        job_file = located.space.job_file if located.space else None
        describe(summary, Subject(job_file, bool(run.risks)) if run else None, verbose, to_stdout=True)


@click.command()
@_job_or_run
@click.option(
    "--only",
    type=click.Choice(["failed", "unknown", "unprocessed"]),
    multiple=True,
    default=["failed"],
    help="Which rows. It may be repeated; the default is failed.",
)
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path, allow_dash=True),
    help="The file; by default CSV on standard output.",
)
def export(named: Path | None, only: tuple[str, ...], output: Path | None) -> None:
    """Write a job's failed, unknown or unprocessed rows to a file that `run --input` takes."""
    from rowferry.run.export import export
    from rowferry.run.faults import opening
    from rowferry.run.locate import locate

    target = None if output in (None, Path("-")) else output
    with opening() as stack:
        count = export(locate(named, stack), only, target)
    say(f"Wrote {count_of_rows(count)}{f' to {target}' if target else ''}.")


@click.command()
@_job_or_run
def report(named: Path | None) -> None:
    """Write a run's report, one HTML page, and print its path."""
    from rowferry.cli.report import report
    from rowferry.run.faults import opening
    from rowferry.run.locate import locate

    with opening() as stack:
        click.echo(short(report(locate(named, stack))))


@click.command()
@click.option("--allow-env", multiple=True, metavar="NAME", help="Let jobs use this variable. It may be repeated.")
@click.option("--max-lanes", type=click.IntRange(1), default=64, help="The most lanes to work at once: 64 by default.")
def worker(allow_env: tuple[str, ...], max_lanes: int) -> None:
    """Work the lanes of runs that were started with --cluster, until told to stop."""
    from rowferry.cli.signals import Signals
    from rowferry.cluster.worker import serve
    from rowferry.core.protocols import Stop
    from rowferry.run.loop import run_to_end

    stop, names = Stop(), [name.strip() for names in allow_env for name in names.split(",")]
    with Signals(stop).handled():
        run_to_end(serve(names, max_lanes, stop, say))
    sys.exit(130 if stop.forced else 0)


COMMANDS = [run, resume, status, export, report, worker]
