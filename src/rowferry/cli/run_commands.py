"""The commands that make and review runs. Each imports what it needs when it runs, to keep start-up short."""

import gc
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rowferry.cli.parameters import PATH, input_option, job_argument, json_option, load
from rowferry.cli.terminal import print_json, printable, say
from rowferry.run.wording import count_of_rows, short

if TYPE_CHECKING:
    from rowferry.job.job import Job
    from rowferry.run.options import Options
    from rowferry.run.summary import Summary
    from rowferry.state.directory import RunDirectory

DEFAULT_LANES = 4

_run_dir = click.argument("run_dir", required=False, type=PATH)
_concurrency = click.option("--concurrency", type=click.IntRange(1, 1000), help="Override execution.concurrency.")
_verbose = click.option("--verbose", "-v", is_flag=True, help="Show every attempt that fails, and every cause in full.")


def _cluster_session(*parts: Any) -> Any:
    from rowferry.cluster.credentials import refuse_stored_credentials
    from rowferry.cluster.session import ClusterSession

    refuse_stored_credentials(parts[0].job)
    return ClusterSession(*parts)


def _directory(run_dir: Path | None) -> "RunDirectory":
    from rowferry.state.directory import RunDirectory
    from rowferry.state.home import latest_run

    return RunDirectory(run_dir or latest_run(Path.cwd()))


def _carry_out(
    job: "Job", options: "Options", work: Callable[[], Coroutine[Any, Any, "Summary"]], as_json: bool, verbose: bool
) -> None:
    from rowferry.cli.ending import describe, exit_code
    from rowferry.cli.progress import Display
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
    options.on_start = lambda directory: setattr(signals, "directory", directory)
    options.cluster_session = _cluster_session
    gc.freeze()
    with signals.handled():
        with display.shown():
            summary = run_to_end(work())
        describe(summary, verbose)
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
    from rowferry.run.begin import start
    from rowferry.run.inputs import Given
    from rowferry.run.options import Options

    if settings["again"] and settings["skip_sent"]:
        raise click.UsageError("--again sends rows that were sent before, and --skip-sent skips them. Choose one.")
    cluster, lanes = settings.pop("cluster"), settings.pop("lanes")
    if lanes and not cluster:
        raise click.UsageError("--lanes goes with --cluster.")
    job, options = load(job_file, cluster), Options(given=Given(input_file), **settings)
    if cluster:
        from rowferry.cluster.credentials import refuse_literals_in_bodies

        refuse_literals_in_bodies(job)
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
@_run_dir
@click.option("--config", "job_file", type=PATH, metavar="JOB", help="The job file, if it has moved.")
@click.option("--retry", type=click.Choice(["failed", "unknown"]), multiple=True, help="Send these rows again.")
@_concurrency
@json_option
@_verbose
def resume(
    run_dir: Path | None,
    job_file: Path | None,
    retry: tuple[str, ...],
    concurrency: int | None,
    as_json: bool,
    verbose: bool,
) -> None:
    """Go on with a run: by default the latest under this folder."""
    from rowferry.run import begin
    from rowferry.run.options import Options

    directory, options = _directory(run_dir), Options(concurrency=concurrency)
    job = load(job_file or begin.job_file_of(directory), bool(directory.record.lanes))
    _carry_out(job, options, lambda: begin.resume(directory, job, options, retry), as_json, verbose)


@click.command()
@_run_dir
@json_option
@_verbose
def status(run_dir: Path | None, as_json: bool, verbose: bool) -> None:
    """Show how a run stands, live or finished."""
    from rowferry.cli.ending import describe
    from rowferry.run import review

    summary = review.status(_directory(run_dir))
    if as_json:
        print_json(summary)
    else:
        describe(summary, verbose, to_stdout=True)


@click.command()
@_run_dir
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
def export(run_dir: Path | None, only: tuple[str, ...], output: Path | None) -> None:
    """Write a run's failed, unknown or unprocessed rows to a file that `run --input` takes."""
    from rowferry.run import review

    target = None if output in (None, Path("-")) else output
    count = review.export(_directory(run_dir), set(only), target)
    say(f"Wrote {count_of_rows(count)}{f' to {target}' if target else ''}.")


@click.command()
@_run_dir
def report(run_dir: Path | None) -> None:
    """Write a run's report, one HTML page, and print its path."""
    from rowferry.cli.report import report

    click.echo(short(report(_directory(run_dir))))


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
