"""The manual agrees with the repository and with the command line."""

import inspect
import os
import re
import shlex
import subprocess
import sys
import textwrap

import click
import pytest

import manual

COMMANDS = dict(manual.commands())
each_page = pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: str(page.relative_to(manual.ROOT)))


def prose(page):
    return manual.CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / target).resolve() if target else page, anchor


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    broken = [
        (file, anchor)
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_the_example_of_a_route_imports_names_that_exist():
    [source] = re.findall(
        r"```python\n( +\"\"\"A small API.*?) +```", (manual.ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL
    )
    exec(textwrap.dedent(source), defined := {})
    assert not inspect.isabstract(defined["GenerateHandler"])


def test_another_page_links_to_each_page():
    linked = {file for page in manual.PAGES for file, _ in links(page) if file != page}
    assert set(manual.PAGES) <= linked


@each_page
def test_the_source_files_that_a_page_names_exist(page):
    folders = "benchmarks|compiler|deploy|docs|examples|infc|passes|runtime|targets|templates|tests"
    named = re.findall(
        rf"(?<![\w/.-])((?:{folders})/[a-z_0-9/-]*(?:\.[a-z0-9]+)*)(?![\w*])(?=[` ])", prose(page)
    )
    assert not [name for name in named if not (manual.ROOT / name).exists()]


@each_page
def test_commands_in_a_page_have_only_options_that_exist(page):
    script = "".join(manual.code_blocks(page, "sh"))
    for line in re.findall(r"^(?:dist/)?(infc [^#|&<>\n]*)", script, re.MULTILINE):
        [path] = [path for path in COMMANDS if f"{line} ".startswith(f"{path} ")]
        known = {flag for option in COMMANDS[path].params for flag in (*option.opts, *option.secondary_opts)}
        flags = {word for word in shlex.split(line.replace("[", "").replace("]", "")) if word.startswith("-")}
        assert flags <= known, line


@pytest.mark.parametrize("path", COMMANDS)
def test_every_option_says_what_it_does(path):
    options = [option for option in COMMANDS[path].params if isinstance(option, click.Option)]
    assert not [option.name for option in options if not (option.help or "").partition("[default")[0].strip()]


def test_the_command_reference_is_the_commands_own_help():
    page = manual.COMMANDS_PAGE.read_text()
    assert page[page.index(manual.GENERATED_FROM) :] == manual.command_reference(), f"Run {manual.__file__}."


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("infc comp", "compile"),
        ("infc serve model --disk-cache-s", "--disk-cache-size"),
        ("infc compile model --target rtx4090,rtx509", "rtx4090,rtx5090"),
        ("infc compile model --quant q5_k_", "q5_k_m"),
        ("infc run mod", "compopt -o default"),
    ],
)
def test_bash_completes_with_the_documented_line(tmp_path, typed, offered):
    """Bash's `default` completion is that of file names."""
    [line] = re.findall(r"`(eval .*bash_source.*)`", (manual.ROOT / "docs/running.md").read_text())
    (program := tmp_path / "infc").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m infc "$@"\n')
    program.chmod(0o755)
    script = f"""{line}
        compopt() {{ echo compopt "$@"; }}
        COMP_WORDS=({typed}) COMP_CWORD={typed.count(" ")}
        $(complete -p infc | grep -o '_infc\\w*') infc
        echo "${{COMPREPLY[@]}}"
    """
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    printed = subprocess.check_output(["bash", "-c", script], cwd=manual.ROOT, env=environment, text=True)
    assert printed.strip() == offered
