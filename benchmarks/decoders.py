"""Compiles a 4,096 by 4,096 matmul and a lookup in each weight format, for four architectures. It needs no GPU.

A cell is the main loop's instructions for each weight of a decode step. Exits 1 if a kernel spills.
"""

from contextlib import closing

import click

from harness.script import print_heading, print_row
from infc.build_cache.store import BuildCache
from infc.compiler.backends.cuda.cubins import choose_launch
from infc.compiler.backends.cuda.triton_pool import TritonPool
from infc.compiler.lowering.kernels import lower
from infc.formats.weights import FORMATS
from infc.host.processor import worker_threads
from infc.ir.parser import parse_module
from infc.targets.catalog import cards
from infc.templates.triton.launches import jobs_for

TARGETS = "rtx3090", "rtx4090", "h100", "rtx5090"
INTEGERS = "int2_g32z", "int3_g64zw", "int4_g128", "int4_g128z", "int8_g256"
KERNELS = """func product(%0: f32[T,4096], %1: packed.FORMAT[4096,4096]) {
  %2 = linear {
    %2 = quantized_matmul(%0, %1) : f32[T,4096]
  }
  return %2
}
func lookup(%0: packed.FORMAT[4096,4096]) {
  %1 = quantized_gather(%0) <by="tokens"> : f32[T,4096]
  return %1
}"""


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(FORMATS)))
def main(names: tuple[str, ...]) -> None:
    print_heading(" | ".join(["Format", *(f"sm_{cards()[name].capability}" for name in TARGETS)]))
    spills = 0
    with worker_threads() as pool, closing(TritonPool(BuildCache())) as triton:
        for name in names or [name for name in FORMATS if not name.startswith("int") or name in INTEGERS]:
            kernels = [lower(each, 4096) for each in parse_module(KERNELS.replace("FORMAT", name)).functions]
            cells = []
            for card in map(cards().__getitem__, TARGETS):
                jobs = [job for kernel in kernels for job in jobs_for(kernel, card, activation_bits=8)]
                built = list(pool.map(lambda job: choose_launch(job, triton, 1), jobs))
                [one] = [each for each in built if each.job.part == "one"]
                config, loop = one.candidate.config.settings, one.cubin.main_loop
                tile = config["tile_rows"] * config["tile_columns"] * config["warp_splits"]
                cell = f"{loop.instructions * one.cubin.threads / tile:.1f}" if loop else "no loop"
                spills += (own := sum(not each.is_usable for each in built))
                cells.append(cell + " SPILLS" * bool(own))
            print_row(name, *cells)
    raise SystemExit(bool(spills))


if __name__ == "__main__":
    main()
