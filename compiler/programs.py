"""Takes the model, and its draft, from their checkpoints to finished IR and a plan."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from infc.artifact.schema.program import ModelInfo, argument_names
from infc.compiler.caching.build_warnings import suppress_warnings
from infc.compiler.caching.inputs import BuildInputs
from infc.compiler.draft import check_keeps_no_state, check_same_tokens
from infc.compiler.frontend.common.checkpoint import Checkpoint
from infc.compiler.frontend.common.imported_model import ImportedModel, ReadOptions
from infc.compiler.frontend.lora.files import LoraAdapter
from infc.compiler.frontend.lora.prompts import check_prompts
from infc.compiler.frontend.lora.updates import updates_for
from infc.compiler.frontend.registry import read_model
from infc.compiler.frontend.text.generation_config import draft_overrides
from infc.compiler.options import CompileOptions
from infc.compiler.planning.precision import FormatChoices, settings_for, warn_about_formats
from infc.compiler.planning.program import CompiledProgram, plan_program
from infc.ir.graph import HIDDEN
from infc.ir.printer import print_module
from infc.passes.pipeline import LAST_SIMPLIFICATION, run_passes
from infc.utils.paths import writing_to


@dataclass(frozen=True)
class TracedProgram(CompiledProgram):
    checkpoint: Checkpoint
    source: ImportedModel
    choices: FormatChoices


@contextmanager
def _with_rare_collection() -> Iterator[None]:
    """Importing torch and tracing make millions of lasting objects, which the collector would scan again and again."""
    usual = gc.get_threshold()
    gc.set_threshold(50_000, 1000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@_with_rare_collection()
def trace_programs(inputs: BuildInputs, dump: Path | None) -> dict[str, TracedProgram]:
    options, real = inputs.options, inputs.options.weights != "random"
    generation = options.override_generation_config
    reading = ReadOptions(real, options.max_context, options.rope_scaling, inputs.chat_template, generation)
    model = read_model(checkpoint := inputs.checkpoints["model"], reading)
    for adapter in inputs.adapters:
        folder = checkpoint.folder if checkpoint.kind == "pretrained" else None
        check_prompts(adapter, model.text, folder, is_chosen=inputs.chat_template is not None)
    parts = {"model": _part("model", checkpoint, model, options, dump, adapters=inputs.adapters)}
    if options.builtin_draft:
        parts["draft"] = _draft_head(parts["model"], replace(reading, draft_head=True), options)
    elif small := inputs.checkpoints.get("draft"):
        overrides = draft_overrides(model.text.suppressed)
        draft = read_model(small, ReadOptions(real, generation=overrides, context_cap=model.max_context))
        check_same_tokens(model, draft)
        parts["draft"] = _part("draft", small, draft, options, None)
        check_keeps_no_state(parts["draft"].plan.program)
    return parts


def _draft_head(model: TracedProgram, reading: ReadOptions, options: CompileOptions) -> TracedProgram:
    """It has the model's own embedding and head, whatever formats they have."""
    theirs = model.plan.program
    ends = argument_names((theirs.embedding, theirs.head), "weight")
    stored = (name for name in ends if "tensor" in model.plan.weight_ops[name].attributes)
    shared = {name: weight for name in stored if (weight := theirs.weights[name]).format != "table"}
    formats = {model.plan.weight_ops[name]["tensor"]: weight.format for name, weight in shared.items()}
    # The model's notices have been given.
    with suppress_warnings():
        source = read_model(model.checkpoint, reading)
    part = _part("draft", model.checkpoint, source, options, None, formats)
    borrowed = (*(f"weight:{name}" for name in shared), f"cache:{HIDDEN}")
    program = part.plan.program.model_copy(
        update={"weights": part.plan.program.weights | shared, "borrowed": borrowed}
    )
    own = {name: op for name, op in part.plan.weight_ops.items() if name not in shared}
    return replace(part, plan=replace(part.plan, program=program, weight_ops=own))


def _part(
    role: str,
    checkpoint: Checkpoint,
    source: ImportedModel,
    options: CompileOptions,
    dump: Path | None,
    formats: Mapping[str, str] | None = None,
    adapters: Sequence[LoraAdapter] = (),
) -> TracedProgram:
    settings = settings_for(role, checkpoint, source, options)
    updates = [updates_for(adapter, checkpoint, source) for adapter in adapters]
    settings = replace(settings, overrides=formats or settings.overrides, adapters=updates)
    for number, (name, module) in enumerate(run_passes(source.module, settings)):
        if name == LAST_SIMPLIFICATION:
            choices = FormatChoices(module, settings)
        if dump:
            dump.mkdir(parents=True, exist_ok=True)
            with writing_to(dump):
                (dump / f"{number:02}-{name}.ir").write_text(print_module(module), "utf-8")
    description = ModelInfo(
        name=role,
        architecture=source.architecture,
        vocabulary=module.functions[-1].results[1].type.size,
        max_context=source.max_context,
        stop_tokens=source.text.stop_tokens,
        special_tokens=source.text.special_tokens,
        sampling=source.text.sampling,
        adapters=tuple(adapter.name for adapter in adapters),
    )
    plan = plan_program(
        module, options.weights == "random", "weights" if role == "model" else f"weights/{role}"
    )
    warn_about_formats(role, plan, settings)
    return TracedProgram(module, plan, description, checkpoint, source, choices)
