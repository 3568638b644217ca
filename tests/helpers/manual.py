"""Reads the manual's pages for the tests. As a script, it writes the command reference from the commands' own help."""

import re
from pathlib import Path

import click

from infc.cli import infc
from infc.cli.build_options import BUILD_SECTION
from infc.cli.engine_options import ENGINE_SECTIONS

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
COMMANDS_PAGE = ROOT / "docs/reference/commands.md"
GENERATED_FROM = "## infc compile\n"
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def code_blocks(page, *languages):
    return [code for language, code in CODE_BLOCK.findall((ROOT / page).read_text()) if language in languages]


def commands(group=infc, path="infc"):
    """Every command that can be run, by the words that name it."""
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from commands(command, f"{path} {name}")
        else:
            yield f"{path} {name}", command


def _table(options):
    rows = ["| Option | Meaning | Default |", "|---|---|---|"]
    for option in options:
        flags, text = option.get_help_record(click.Context(infc))
        meaning, _, notes = text.partition("  [")
        default = re.search(r"default: ([^;\]]*)", notes)
        cells = (
            f"`{flags}`",
            re.sub(r"(?<!\w)(--[a-z-]+|\$[A-Z_]+|\*[\w.]*\w)", r"`\1`", meaning),
            default[1] if default else "",
        )
        rows.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(rows)


def command_reference():
    shared = {
        "Engine options": ENGINE_SECTIONS["Engine options"],
        "Build options": next(iter(BUILD_SECTION.values())),
    }
    parts = []
    for path, command in commands():
        usage = " ".join([path, *command.collect_usage_pieces(click.Context(command))])
        parts += f"## {path}", f"```\n{usage}\n```", re.sub(r"\n +", "\n", command.help.strip())
        options = [option for option in command.params if isinstance(option, click.Option)]
        groups = [title for title, group in shared.items() if set(group) <= set(options)]
        if own := [option for option in options if not any(option in shared[title] for title in groups)]:
            parts.append(_table(own))
        if links := [f"[{title.lower()}](#{title.lower().replace(' ', '-')})" for title in groups]:
            parts.append(f"It also takes the {' and the '.join(links)}.")
    for title, group in shared.items():
        parts += f"## {title}", _table(group)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    COMMANDS_PAGE.write_text(COMMANDS_PAGE.read_text().partition(GENERATED_FROM)[0] + command_reference())
