"""Compiles an 8B shape for every shipped target, audits each cubin, and shows where three cards' choices differ.

It needs no GPU. Exits 1 if a kernel fails the audit of its disassembly.
"""

from importlib.metadata import version
from itertools import product

import click

import infc
from harness.audit import audit_card, summarize
from harness.script import names_argument, print_heading, print_row, work_folder
from infc.artifact.reader import Artifact
from infc.compiler.lowering.kernels import lower
from infc.runtime.checks.kernels import kernel_functions
from infc.selftest.fixtures.model_cases import ModelCase
from infc.targets.catalog import cards
from infc.targets.cuda import costs
from infc.targets.cuda.cubin import read_cubin
from infc.templates.kernels import Kernel, Linear
from infc.templates.triton.launches import jobs_for

COMPARED = "rtx3090", "rtx4090", "rtx5090"


def print_audit(artifact: Artifact, name: str, quant: str) -> bool:
    manifest, card = artifact.manifest, cards()[name]
    own, reports = manifest.cards[name], audit_card(artifact, name)
    instructions, faults = summarize(reports)
    in_layer = [launch for call in manifest.program.layers[0].calls for launch in own.kernels[call.kernel]]
    print_row(
        name,
        quant,
        len(own.launches),
        sum(launch.serves(1) for launch in in_layer),
        instructions,
        " ".join(launch.arithmetic for launch in in_layer if launch.name.endswith("_many")),
        f"{max(launch.shared_bytes for launch in own.launches):,} of {card.shared_bytes_per_block:,}",
        "; ".join(faults) or "none",
    )
    return not faults


def title(kernel: Kernel) -> str:
    if not isinstance(kernel, Linear):
        return type(kernel).__name__.lower()
    return f"{sum(output.rows * len(output.matrices) for output in kernel.outputs)} x {kernel.columns}"


def choices(artifact: Artifact, name: str) -> dict[str, tuple[str, str]]:
    """Each tiled launch's configuration, and for its first typical step, its waves and its tightest limit."""
    card, found = cards()[name], {}
    launches = {launch.name: launch for launch in artifact.manifest.cards[name].launches}
    for function in kernel_functions(artifact):
        kernel = lower(function, artifact.manifest.model.max_context)
        jobs = jobs_for(kernel, card, activation_bits=artifact.manifest.activation_bits)
        for job in (job for job in jobs if "tile_rows" in job.configs[0].settings):
            launch, config = launches[job.name], launches[job.name].config
            [candidate] = [each for each in job.candidates.values() if each.config.settings == config]
            cubin = read_cubin(artifact.file(launch.cubin).read_bytes())
            work = candidate.cost(job.shapes[0]).as_compiled(cubin, launch.shared_bytes)
            resident = min(work.programs, costs.occupancy(work, card) * card.multiprocessors)
            limits = costs.limits(work, card, resident)
            tile = "x".join(str(size) for key, size in config.items() if key.startswith("tile_"))
            spread = f"s{config['splits']}" if "splits" in config else f"p{config['programs']}"
            found[f"{title(kernel)}, {job.part}"] = (
                f"{tile} w{config['warps']} d{config['stages']} {spread}",
                f"{work.programs / card.multiprocessors:.1f}, {max(limits, key=limits.__getitem__)}",
            )
    return found


@click.command(help=__doc__)
@names_argument(cards())
@click.option("--quant", "quants", multiple=True, default=["q4_k"], show_default=True)
@click.option("--kv", default="f16", show_default=True)
def main(names: tuple[str, ...], quants: tuple[str, ...], kv: str) -> None:
    passed, chosen = True, {}
    print(f"Triton {version('triton')}\n")
    print_heading(
        "Target | Format | Launches | In a layer's decode | "
        "Instructions a weight | Prompts | Shared bytes | Faults"
    )
    with work_folder() as folder:
        for quant, name in product(quants, names):
            case = ModelCase("llama", quant, kv, {"num_hidden_layers": 32}, full_size=True)
            model = case.write_config(folder / "model")
            # The size lets a format that is too large for the card be audited too.
            infc.compile(model, f"{name}:64GB", folder / name, quant=quant, kv=kv, weights="random")
            built = Artifact(folder / name)
            passed &= print_audit(built, name, quant)
            if name in COMPARED and quant == quants[0]:
                chosen[name] = choices(built, name)
    if len(chosen) > 1:
        print(
            "\nTile, warps, depth, and splits or resident programs (programs for each SM, tightest limit), "
            "where the cards differ:\n"
        )
        print_heading(" | ".join(["Launch", *chosen]))
        for launch in next(iter(chosen.values())):
            cells = [own[launch] for own in chosen.values()]
            if len({config for config, _ in cells}) > 1:
                print_row(launch, *(f"{config} ({why})" for config, why in cells))
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
