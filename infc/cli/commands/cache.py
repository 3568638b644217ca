"""`infc cache`"""

import json

import click

from infc.cli.options import CACHE_OPTION
from infc.cli.terminal import print_table
from infc.utils.sizes import format_size, parse_size


@click.group()
def command() -> None:
    """Show or shrink the build cache."""


@command.command(params=[CACHE_OPTION])
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def info(as_json: bool) -> None:
    """Show where the cache is, and what it holds."""
    from infc.build_cache.store import KINDS, BuildCache, size_limit, total_bytes

    store = BuildCache()
    entries = store.usage()
    kinds = {kind: [entry for entry in entries if entry.kind == kind] for kind in KINDS}
    if as_json:
        listed = {kind: {"entries": len(own), "bytes": total_bytes(own)} for kind, own in kinds.items()}
        summary = {"folder": str(store.folder), "bytes": total_bytes(entries), "limit": size_limit()}
        click.echo(json.dumps(summary | listed, indent=2))
        return
    click.echo(f"{store.folder}: {format_size(total_bytes(entries))} of {format_size(size_limit())}\n")
    rows = [[kind, str(len(own)), format_size(total_bytes(own))] for kind, own in kinds.items()]
    print_table(["Kind", "Entries", "Size (kinds share files)"], rows)


@command.command(params=[CACHE_OPTION])
@click.option(
    "--size",
    metavar="SIZE",
    help="Keep this much, the last used first.  [default: 50GB, or $INFC_CACHE_SIZE]",
)
@click.option("--days", type=click.FloatRange(0), help="Also remove what has not been used for this long.")
@click.option("--all", "everything", is_flag=True, help="Remove everything.")
def prune(size: str | None, days: float | None, everything: bool) -> None:
    """Remove the entries that were used longest ago. Artifacts outside the cache stay whole."""
    from infc.build_cache.store import BuildCache, size_limit, total_bytes

    store, kept = BuildCache(), size_limit() if size is None else parse_size(size, minimum=0)
    removed, freed = store.prune(0 if everything else kept, max_days=days)
    click.echo(
        f"Removed {removed} entries of {format_size(freed)}. {format_size(total_bytes(store.usage()))} remain."
    )
