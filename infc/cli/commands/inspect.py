"""`infc inspect`"""

import json
from typing import TYPE_CHECKING

import click

from infc.cli.options import ANY_PATH, CACHE_OPTION, WEIGHTS_OPTION, command_with, option
from infc.cli.terminal import print_status, progress_bars

if TYPE_CHECKING:
    from infc.artifact.reader import Artifact


@command_with(
    option("--json", "as_json", is_flag=True, help="Print JSON."),
    option("--kernels", is_flag=True, help="List every kernel with its configuration."),
    option("--tensors", is_flag=True, help="List every matrix with its format."),
    option(
        "--verify", is_flag=True, help="Check every file's hash, and with --weights-from the checkpoint's."
    ),
    WEIGHTS_OPTION,
    CACHE_OPTION,
)
@click.argument("artifact", type=ANY_PATH)
def command(
    artifact: str, as_json: bool, kernels: bool, tensors: bool, verify: bool, weights_from: tuple[str, ...]
) -> None:
    """Show an artifact's stages, memory, kernels and estimated speed."""
    from infc.artifact.reader import Artifact
    from infc.cli.summary import print_summary, summarize

    opened = Artifact(artifact, weights_from, to_run=False)
    for name in opened.manifest.files:
        opened.sized_file(name)
    if verify:
        _verify(opened)
    summary = summarize(opened.manifest)
    if as_json:
        click.echo(json.dumps(summary, indent=2))
        return
    if opened.is_outdated:
        print_status(
            f"It has format version {summary['format_version']}, so these kernels are replaced before it runs. "
            f"To do that once: {opened.migration_command}"
        )
    print_summary(summary, kernels, tensors)


def _verify(artifact: "Artifact") -> None:
    """Hash every file again. This also corrects the hashes that the cache remembers."""
    from infc.build_cache.store import BuildCache
    from infc.weights.loader import check_sources, verify_packed

    manifest, store = artifact.manifest, BuildCache(rehash=True)
    with progress_bars() as progress:
        for done, name in enumerate(manifest.files, 1):
            artifact.file(name, rehash=True)
            progress("Checking files", done, len(manifest.files))
        packed = sum(verify_packed(artifact, name, store, progress) for name in manifest.links)
        unchecked = [name for name in manifest.links if not check_sources(artifact, name, store, progress)]
    cached = f" So do those of the {packed} that the build cache has packed." * bool(packed)
    later = " The checkpoint is checked when it is packed, or here with --weights-from." * bool(unchecked)
    print_status(f"The hashes of all {len(manifest.files)} files match.{cached}{later}")
