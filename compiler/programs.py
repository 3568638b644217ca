"""Takes each program of a build from its checkpoint, through the passes, to a `CompiledProgram`."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tokenizers import Tokenizer

from infc.artifact.schema.program import ModelInfo, WeightSpec, argument_names
from infc.compiler.caching.cached_build import record_warnings
from infc.compiler.caching.inputs import BuildInputs
from infc.compiler.frontend.interface import (
    Checkpoint,
    DraftTarget,
    ImportedDrafter,
    ImportedModel,
    ReadOptions,
)
from infc.compiler.frontend.lora.files import LoraAdapter
from infc.compiler.frontend.lora.updates import check_prompts, updates_for
from infc.compiler.frontend.registry import read_model
from infc.compiler.frontend.text_files import draft_overrides
from infc.compiler.options import CompileOptions
from infc.compiler.planning.precision import FormatChoices, pass_options, warn_about_formats
from infc.compiler.planning.program import CompiledProgram, Signature, plan_program
from infc.errors import InfcError
from infc.ir.graph import HIDDEN
from infc.ir.printer import print_module
from infc.passes.attach_taps import with_cache_writes
from infc.passes.options import DRAFTER, TapReader
from infc.passes.page_attention import page_attention
from infc.passes.pipeline import LAST_SIMPLIFICATION, run_passes
from infc.tokenizer.codec import same_tokens
from infc.utils.paths import writing_to

_READER_WEIGHTS = "weights/draft/taps.safetensors"


@dataclass(frozen=True)
class TracedProgram(CompiledProgram):
    """A compiled program that comes from a checkpoint, and not from an artifact's stored IR."""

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
    """The model's program, and the draft's if there is one."""
    options, real = inputs.options, inputs.options.weights != "random"
    generation = options.override_generation_config
    reading = ReadOptions(real, options.max_context, options.rope_scaling, inputs.chat_template, generation)
    checkpoint, second = inputs.checkpoints["model"], inputs.checkpoints.get("draft")
    has_drafter = bool(second and second.frontend.is_drafter(second))
    model = read_model(checkpoint, replace(reading, taps=has_drafter))
    for adapter in inputs.adapters:
        check_prompts(adapter, model.text, is_chosen=inputs.chat_template is not None)
    if second and has_drafter:
        return _with_drafter(inputs, model, dump)
    # The model's warnings have been given.
    with record_warnings(quiet=True):
        head = read_model(checkpoint, replace(reading, draft_head=True)) if options.builtin_draft else None
    main = compile_program(
        "model", Signature(), checkpoint, model, options, dump, adapters=inputs.adapters, draft_head=head
    )
    programs = {"model": main}
    if head:
        programs["draft"] = _builtin_draft(main, head, options)
    elif second:
        programs["draft"] = _draft_model(main, second, options)
    return programs


def _draft_model(main: TracedProgram, checkpoint: Checkpoint, options: CompileOptions) -> TracedProgram:
    """Compiles a smaller model, whose token ids must mean what the main one's do."""
    generation, context = draft_overrides(main.source.text.suppressed), main.source.max_context
    source = read_model(
        checkpoint, ReadOptions(options.weights != "random", generation=generation, context_cap=context)
    )
    ours, theirs = main.source.text.tokenizer, source.text.tokenizer
    if ours and theirs and not same_tokens(Tokenizer.from_str(ours), Tokenizer.from_str(theirs)):
        raise InfcError(
            "The draft has another tokenizer than the model, so none of its tokens could be accepted. "
            "Give --draft a smaller model of the same family."
        )
    draft = compile_program("draft", Signature("draft"), checkpoint, source, options)
    if draft.program.has_states:
        raise InfcError(
            "The draft has recurrent layers, whose state cannot go back on a wrong guess. Use --draft builtin, or a "
            "draft that has only attention."
        )
    return draft


def _builtin_draft(main: TracedProgram, head: ImportedModel, options: CompileOptions) -> TracedProgram:
    """Compiles the model's multi-token-prediction layer, which borrows the matrices of its embedding and head."""
    ends = argument_names((block for block in main.program.blocks if block.kind != "layer"), "weight")
    # The head has its own matrices where it has other values under the model's names.
    sources = main.source.weight_sources
    same = {tensor for tensor in head.formats if head.weight_sources.get(tensor) == sources.get(tensor)}
    stored = (name for name in ends if main.weight_ops[name].attributes.get("tensor") in same)
    shared = {name: weight for name in stored if (weight := main.program.weights[name]).format != "table"}
    formats = {main.weight_ops[name]["tensor"]: weight.format for name, weight in shared.items()}
    draft = compile_program(
        "draft", Signature("draft"), main.checkpoint, head, options, formats=formats, draft_head=head
    )
    return _borrowing(draft, shared, [HIDDEN])


def _with_drafter(inputs: BuildInputs, model: ImportedModel, dump: Path | None) -> dict[str, TracedProgram]:
    """Compiles a model that feeds a drafter its hidden states, and that drafter."""
    options, checkpoint, files = inputs.options, inputs.checkpoints["model"], inputs.checkpoints["draft"]
    drafter = files.frontend.read_drafter(files, DraftTarget(checkpoint, model, options.weights == "copy"))
    settings = pass_options("draft", files, drafter, options)
    stages = run_passes(drafter.module, settings, "draft")
    paged = next(module for last_pass, module in stages if last_pass == page_attention.__name__)
    reader = with_cache_writes(drafter.reader, paged, settings)
    main = compile_program(
        "model", Signature(), checkpoint, model, options, dump, adapters=inputs.adapters, reader=reader
    )

    # The drafter's tensors that the model's steps read are packed with its others, from its checkpoint.
    tensors = {name: op["tensor"] for name, op in main.weight_ops.items() if "tensor" in op.attributes}
    read = {name: main.weight_ops[name] for name, tensor in tensors.items() if tensor.startswith(DRAFTER)}
    weights = {
        name: weight.model_copy(update={"file": _READER_WEIGHTS}) if name in read and weight.file else weight
        for name, weight in main.program.weights.items()
    }
    main = replace(
        main,
        program=main.program.model_copy(update={"weights": weights}),
        weight_ops={name: op for name, op in main.weight_ops.items() if name not in read},
    )
    lent = {op["name"] for op in drafter.module.functions[0].ops if op.attributes.get("name") in tensors}
    formats = {tensors[name]: weights[name].format for name in lent if weights[name].format != "table"}
    draft = compile_program(
        "draft", Signature("draft"), files, drafter, options, formats=formats, draft_head=drafter
    )
    shared = {name: weight for name, weight in weights.items() if name in lent or name.startswith(DRAFTER)}
    draft = _borrowing(draft, shared, [name for name in draft.program.caches if name in main.program.caches])
    return {"model": main, "draft": replace(draft, weight_ops=draft.weight_ops | read)}


def _borrowing(
    draft: TracedProgram, weights: Mapping[str, WeightSpec], caches: Sequence[str]
) -> TracedProgram:
    """The draft, with these weights and caches taken from the model's last stage."""
    borrowed = (*(f"weight:{name}" for name in weights), *(f"cache:{name}" for name in caches))
    program = draft.program.model_copy(
        update={"weights": {**draft.program.weights, **weights}, "borrowed": borrowed}
    )
    own_ops = {name: op for name, op in draft.weight_ops.items() if name not in weights}
    return replace(draft, program=program, weight_ops=own_ops)


def compile_program(
    name: str,
    signature: Signature,
    checkpoint: Checkpoint,
    source: ImportedModel,
    options: CompileOptions,
    dump: Path | None = None,
    formats: Mapping[str, str] | None = None,
    adapters: Sequence[LoraAdapter] = (),
    draft_head: ImportedModel | None = None,
    reader: TapReader | None = None,
) -> TracedProgram:
    """Runs the passes of the signature's task. `formats` fixes those of some tensors, whatever the options say."""
    settings = pass_options(signature.task, checkpoint, source, options)
    updates = [updates_for(adapter, checkpoint, source) for adapter in adapters]
    settings = replace(settings, overrides=formats or settings.overrides, adapters=updates, reader=reader)
    for op in draft_head.module.functions[0].ops if draft_head else ():
        if op.kind == "recall":
            settings = replace(settings, hidden_width=op.result.type.size)
    for number, (last_pass, module) in enumerate(run_passes(source.module, settings, signature.task)):
        if last_pass == LAST_SIMPLIFICATION:
            choices = FormatChoices(module, settings)
        if dump:
            dump.mkdir(parents=True, exist_ok=True)
            with writing_to(dump):
                (dump / f"{number:02}-{last_pass}.ir").write_text(print_module(module), "utf-8")
    model = ModelInfo(
        name=name,
        architecture=source.architecture,
        max_context=source.max_context,
        stop_tokens=source.text.stop_tokens,
        special_tokens=source.text.special_tokens,
        sampling=source.text.sampling,
        adapters=tuple(adapter.name for adapter in adapters),
    )
    if isinstance(source, ImportedDrafter):
        model = model.model_copy(update={"block_size": source.block_size, "mask_token": source.mask_token})
    folder = "weights" if signature.task == "generate" else f"weights/{name}"
    compiled = plan_program(module, signature, model, folder, options.weights == "random")
    warn_about_formats(compiled, settings)
    return TracedProgram(**vars(compiled), checkpoint=checkpoint, source=source, choices=choices)
