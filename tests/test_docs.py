"""The manual's examples run, and it names every command, option and key."""

import csv
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import msgspec
import pytest
import xlsxwriter

import rowferry
from rowferry.cli.main import commands
from rowferry.job.job import Job
from rowferry.job.spec import Spec
from rowferry.library.calls import RunOptions

ROOT = Path(__file__).resolve().parents[1]
PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
MANUAL = "\n".join(PAGES.values())


def blocks(language, page=None):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page] if page else MANUAL, re.M | re.S)


def command_lines(page=None):
    lines = (line for block in blocks("sh", page) for line in block.replace("\\\n", " ").splitlines())
    words = (shlex.split(line.removesuffix("&"), comments=True) for line in lines)
    return [line[line.index("rowferry") + 1 :] for line in words if "rowferry" in line[:2] and line[0] != "cd"]


def test_every_command_and_option_is_documented():
    names = [f"rowferry {name}" for name in commands.commands]
    options = (param for command in commands.commands.values() for param in command.params)
    names += [flag for option in options if isinstance(option, click.Option) for flag in option.opts]
    assert [name for name in names if not re.search(rf"(?<![\w-]){name}(?![\w-])", MANUAL)] == []


def test_every_key_of_the_job_file_and_name_of_the_library_is_documented():
    keys = {key for kind in msgspec.json.schema(Spec)["$defs"].values() for key in kind["properties"]}
    assert len(keys) > 80
    assert [key for key in sorted(keys) if not re.search(rf"`([\w.]+\.)?{key}[`:]", MANUAL)] == []
    names = [*rowferry.__all__, *RunOptions.__annotations__]
    assert [name for name in names if not re.search(rf"`(await )?{name}\b", PAGES["library.md"])] == []


def test_every_link_leads_to_a_file_and_a_heading():
    for name, text in PAGES.items():
        folder = ROOT if name == "README.md" else ROOT / "docs"
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)(?:#([^)]+))?\)", text):
            assert (folder / target).exists(), (name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", (folder / target).read_text(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (name, anchor)


@pytest.mark.parametrize("line", command_lines(), ids=" ".join)
def test_a_command_line_parses(line):
    assert commands.commands[line[0]].make_context(line[0], line[1:])


@pytest.mark.parametrize(
    "text", [text for text in blocks("yaml") if re.search("^input:", text, re.M)], ids=lambda _: "job"
)
def test_a_job_compiles(text, work):
    env = dict.fromkeys(re.findall(r"env\.(\w+)", text), "http://127.0.0.1/placeholder")
    assert Job.load(work.job(text), env).streams[0].leaf.has_source


RECIPE_ROW = {"sku": "a1", "name": "n", "price": "19.99", "url": "u", "id": 1, "updated_at": "2024-01-01T00:00:00Z"}


@pytest.mark.parametrize("text", blocks("yaml", "recipes.md"), ids=lambda _: "recipe")
def test_a_recipe_runs(text, work, api):
    reply = {"id": "r1", "ok": True, "state": "done", "results": [{"status": 200}]}
    api.handler = lambda request: (200, [RECIPE_ROW] if request.path == "/orders" else reply)
    for name in re.findall(r"input: \{file: ([\w.]+)", text):
        table = ",".join(RECIPE_ROW) + "\n" + ",".join(map(str, RECIPE_ROW.values()))
        work.write(name, table if name.endswith(".csv") else msgspec.json.encode(RECIPE_ROW))
    assert rowferry.run(work.job(text.replace("https://api.example.com", api.url))).succeeded == 1


@pytest.mark.parametrize("page", [page for page in PAGES if blocks("python", page)])
def test_the_python_examples_run(page, work, api):
    program = "\n".join(blocks("python", page)).replace("https://api.example.com", api.url)
    done = subprocess.run([sys.executable, "-c", program], cwd=work.path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert api.requests


def test_the_tutorial_takes_a_spreadsheet_into_gitea_in_five_commands(work, gitea, unique):
    issues = gitea.create_repository(unique)
    with xlsxwriter.Workbook(work.path / "issues.xlsx") as book:
        sheet = book.add_worksheet()
        for number in range(41):
            row = ("Title", "Body") if not number else ("" if number in (9, 23) else f"Task {number}", f"Row {number}")
            sheet.write_row(number, 0, row)
    work.write(".env", f"TOKEN={gitea.token}\n")
    address = "http://localhost:3000/api/v1/repos/me/todo/issues"
    lines = [[word.replace(address, gitea.url + issues) for word in line] for line in command_lines("tutorial.md")]
    init, trial, rest, export, corrected = lines

    assert (work.run(*init).code, work.run(*trial).code, len(gitea.issues(issues))) == (0, 0, 5)
    ending = work.run(*rest)
    assert ending.code == 1
    assert blocks("text", "tutorial.md")[0].replace("http://localhost:3000", gitea.url) in ending.err
    assert work.run(*export).code == 0
    rows = [row | {"Title": f"Task {row['_row_number']}"} for row in work.csv("failed.csv")]
    with (work.path / "failed.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([rows[0], *(row.values() for row in rows)])
    assert (work.run(*corrected).code, work.run(*rest).code) == (0, 2)
    assert sorted(issue["title"] for issue in gitea.issues(issues)) == sorted(f"Task {n}" for n in range(1, 41))
