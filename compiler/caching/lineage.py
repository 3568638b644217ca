"""Decides which of an artifact's pages in disk caches also serve the artifact that is made from it."""

from infc.artifact.reader import Artifact, checksum
from infc.artifact.schema.kernels import HOST
from infc.artifact.schema.manifest import CacheLineage, Manifest
from infc.artifact.schema.program import argument_names


def with_lineage(new: Manifest, source: Artifact) -> Manifest:
    old = source.manifest
    unchanged = new.model_copy(update={"lineage": old.lineage})
    if checksum(unchanged.model_dump(mode="json")) == source.checksum:
        return unchanged
    if _page_contents(old) != _page_contents(new):
        return new
    in_ram = tuple(layer for stage in old.program.stages for layer in stage.experts_in_ram)
    lineage = CacheLineage(
        cpu=source.identity(batch_invariant=True),
        cards=source.identity(batch_invariant=False) if _cards_agree(old, new) else None,
        experts_in_ram=in_ram if old.lineage.experts_in_ram is None else old.lineage.experts_in_ram,
    )
    return new.model_copy(update={"lineage": lineage})


def _page_contents(manifest: Manifest) -> dict[str, object]:
    """A page holds its caches in the order in which the calls name them."""
    return {
        program_name: [
            [(name, program.caches.get(name)) for name in argument_names((block,), "cache")]
            for block in program.blocks
        ]
        for program_name, program in manifest.programs.items()
    }


def _cards_agree(old: Manifest, new: Manifest) -> bool:
    """Whether pages from the old kernels of cards are as good as the new ones'. The CPU's have the same bits."""
    on_cards = [
        each for manifest in (old, new) for target, each in manifest.kernels.items() if target != HOST
    ]
    if any(each.is_miscompiled for each in on_cards):
        return False
    if old.deterministic != new.deterministic:
        return False
    if old.activation_bits != new.activation_bits and any(each.activation_bits < 16 for each in on_cards):
        return False
    # Other kernels add in another order, and a deterministic answer must not depend on what was cached.
    return not (new.deterministic and on_cards)
