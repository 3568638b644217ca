"""`infc targets`"""

import json

import click

from infc.cli.terminal import print_table
from infc.errors import InfcError


@click.command()
@click.argument("name", required=False)
def command(name: str | None) -> None:
    """List the devices that infc compiles for. With a NAME, or auto for the cards here, print its TOML file."""
    from infc.targets.catalog import cards

    if name:
        _describe(name)
        return
    rows = [
        [
            card.name,
            card.title,
            f"sm_{card.capability}",
            str(card.multiprocessors),
            f"{card.memory_gb:g} GB",
            f"{card.bandwidth_gb_per_second:g} GB/s",
            "yes" if card.has_fp8 else "in software",
        ]
        for card in sorted(cards().values(), key=lambda card: card.bandwidth_gb_per_second)
    ]
    rows.append(["cpu", "AVX-512, AVX2 or portable C", "", "", "", "", "in software"])
    print_table(["Target", "Device", "Code", "SMs", "Memory", "Bandwidth", "FP8 KV"], rows)


def _describe(name: str) -> None:
    from infc.runtime.devices.registry import local_targets
    from infc.targets.catalog import find_target

    is_auto = name.strip().lower() == "auto"
    targets = local_targets() if is_auto else [find_target(name.strip())]
    if not (found := [target.card for target in targets if target.card]):
        raise InfcError("There is no card to describe, and the cpu target has no file. Name a card.")
    files = []
    for card in dict.fromkeys(found):
        # A JSON string, number or list of strings is TOML too.
        fields = card.model_dump(exclude={"name", "aliases"})
        lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in fields.items())
        files.append("\n".join([f"# {card.name}.toml", *lines]))
    click.echo("\n\n".join(files))
