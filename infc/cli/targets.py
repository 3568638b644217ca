"""`infc targets`"""

import click

from infc.cli.terminal import print_table


@click.command("targets")
def command() -> None:
    """List the devices that infc compiles for."""
    from infc.targets.catalog import cards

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
    rows.append(["cpu", "AVX2, or portable C", "", "", "", "", "in software"])
    print_table(["Target", "Device", "Code", "SMs", "Memory", "Bandwidth", "FP8 KV"], rows)
