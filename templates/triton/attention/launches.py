"""The launches of paged attention on a card."""

from collections.abc import Iterator

from infc.artifact.schema.kernels import LaunchGrid
from infc.artifact.step import MAX_SEQUENCES, MAX_STEP_TOKENS
from infc.formats.weights import round_up
from infc.targets.cuda.card import Card
from infc.templates.jobs import TuningShape
from infc.templates.kernels import Attention
from infc.templates.triton.attention import configs as spaces
from infc.templates.triton.configs import FEW_TOKENS
from infc.templates.triton.jobs import Candidate, TritonJob, ranked_job


def attention_jobs(kernel: Attention, card: Card, deterministic: bool) -> Iterator[TritonJob]:
    def load(decodes: int, prompt: int, context: int) -> TuningShape:
        return TuningShape(decodes, prompt, min(context, kernel.max_context))

    # Past 16 rows, the decodes may be a large batch, or a long one beside a prompt.
    classes = {
        "tokens": ((1, FEW_TOKENS), (load(1, 0, 512), load(1, 0, 8192), load(8, 0, 1024))),
        "decodes": ((FEW_TOKENS + 1, MAX_STEP_TOKENS), (load(32, 0, 2048), load(1, 16, 8192))),
        "prompts": ((FEW_TOKENS + 1, MAX_STEP_TOKENS), (load(0, 256, 4096), load(0, 2048, 2048))),
    }
    if deterministic:
        classes = {"all": ((1, MAX_STEP_TOKENS), (load(8, 0, 1024), load(0, 512, 2048)))}
    for takes, (rows, loads) in classes.items():
        configs = spaces.attention_configs(kernel, card, takes)
        candidates = [_candidate(kernel, card, takes, config, loads) for config in configs]
        if takes == "tokens" and card.overlaps_launches:
            candidates = _fitting_beside_matmuls(candidates, card)
        yield ranked_job(kernel, card, takes, rows, loads, candidates)


def _fitting_beside_matmuls(candidates: list[Candidate], card: Card) -> list[Candidate]:
    """Timing a launch alone would not show that it cannot start early. Wide heads still get room for a pipeline."""
    pipelined = (
        each.works[0].shared_bytes
        for each in candidates
        if each.config.stages > 2 and each.config.settings["tile_keys"] >= 32
    )
    room = max(card.shared_bytes_per_multiprocessor // 3, min(pipelined))
    return [each for each in candidates if each.works[0].shared_bytes <= room]


def _candidate(
    kernel: Attention, card: Card, takes: str, config: spaces.AttentionConfig, loads: tuple[TuningShape, ...]
) -> Candidate:
    """No grid follows the contexts or the sequences. Programs find their own work in the step table."""
    heads, programs = kernel.cache.heads, spaces.programs_for_a_head(kernel, card, config)
    tokens = {"tokens": 1, "decodes": 0}.get(takes, config.tile_rows // kernel.group)
    grid = LaunchGrid(rows_per_program=tokens, programs=programs, second=heads)
    # A part is each query's result, then each one's log-sum.
    part_floats = kernel.group * kernel.cache.width + round_up(kernel.group, 16)
    contexts = {"tokens": FEW_TOKENS, "decodes": MAX_SEQUENCES}.get(takes, 0)
    scratch = 4 * (programs + contexts) * heads * part_floats if contexts else 0
    parameters = {
        "takes": takes,
        "most_rows": FEW_TOKENS,
        "part_floats": part_floats,
        "blended": spaces.blended_at_once(kernel, config),
        "written": spaces.written_at_once(kernel, config),
        "unsplit": spaces.UNSPLIT_TILES,
        "gap": spaces.STARTING_TILES,
        "prefetched": spaces.PREFETCHED_KEYS,
    }
    works = tuple(spaces.attention_work(kernel, card, takes, config, load) for load in loads)
    return Candidate(
        "attention", config, grid, works, scratch, contexts * heads, parameters, config.warp_groups
    )
