"""The commands that write, check and serve jobs. Each imports what it needs when it runs, to keep start-up short."""

import sys
from pathlib import Path

import click

from rowferry.cli.parameters import PATH, input_option, job_argument, json_option, load
from rowferry.cli.terminal import print_json, printable, say
from rowferry.run.wording import count_of_rows


@click.command()
def demo() -> None:
    """See a run, a stop, a resume and the accounting, against a flaky API on this machine."""
    from rowferry.cli.demo import demo

    demo()


@click.command()
@click.argument("data", type=PATH)
@click.option("--from-curl", "curl", metavar="'curl ...'", help="A request from the API's documentation.")
@click.option("--output", "-o", type=PATH, default="job.yaml", help="The job file to write; by default job.yaml.")
def init(data: Path, curl: str | None, output: Path) -> None:
    """Write a commented job file for a data file."""
    from rowferry.init.writer import init

    init(data, curl, output, say)


@click.command()
@job_argument
@input_option
@json_option
def validate(job_file: Path, input_file: str | None, as_json: bool) -> None:
    """Check a job and build every row's request, with no network."""
    from rowferry.run import rehearse
    from rowferry.run.inputs import StandIn
    from rowferry.run.loop import run_to_end

    job = load(job_file)
    found = run_to_end(rehearse.validate(job, StandIn(input_file), say))
    if as_json:
        print_json(found)
    elif found.rows is None:
        say(f"{job.name} is valid. Its rows come from a server, so they are checked as they are read.")
    else:
        filtered = f", of which input.where leaves out {found.filtered:,}" if found.filtered else ""
        say(f"{job.name} is valid: {count_of_rows(found.rows)}{filtered}.")


@click.command()
@job_argument
@click.option("--reset", is_flag=True, help="Forget it all: the next run sends and reads everything.")
@click.option("--forget", "key", metavar="KEY", help="Forget one row: the next run sends it as a new one.")
@click.option(
    "--forget-failed", is_flag=True, help="Give up the failed rows: `export` and `--retry` no longer take them."
)
@json_option
def state(job_file: Path, reset: bool, key: str | None, forget_failed: bool, as_json: bool) -> None:
    """Show what a job remembers, or make it forget."""
    from rowferry.run import remembered

    if reset + forget_failed + (key is not None) > 1:
        raise click.UsageError("Give one of --reset, --forget and --forget-failed.")
    job = load(job_file)
    if reset:
        remembered.reset(job)
        say(f"{job.name} remembers nothing now. Its next run sends and reads everything.")
    elif key is not None:
        remembered.forget_key(job, key)
        say(f"{job.name} has forgotten the row '{key}'. When a run next reads it, it is sent as a new one.")
    elif forget_failed:
        say(f"{job.name} has given up {count_of_rows(remembered.forget_failed(job), 'failed')}.")
    elif as_json:
        print_json(remembered.state(job))
    else:
        click.echo(printable(remembered.in_words(job.name, remembered.state(job))))


@click.command()
def schema() -> None:
    """Print the job file's JSON Schema, for editors."""
    import msgspec

    from rowferry.job.spec import Spec

    print_json({"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Spec)})


@click.command()
@job_argument
@click.argument("action", type=click.Choice(["spec", "check", "discover", "read"]))
@click.option("--config", type=PATH, help="A JSON file with the values of the job's env names.")
@click.option("--catalog", type=PATH, help="The configured catalog: which streams to read, and how.")
@click.option("--state", type=PATH, help="The state to go on from.")
def airbyte(job_file: Path, action: str, config: Path | None, catalog: Path | None, state: Path | None) -> None:
    """Serve a job's input as an Airbyte source connector."""
    from rowferry.cli.airbyte import serve

    sys.exit(serve(job_file, action, config, catalog, state))


COMMANDS = [demo, init, validate, state, schema, airbyte]
