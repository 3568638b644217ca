"""`infc.compile`: from a model to an artifact."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infc import __version__
from infc.artifact.manifest import CHAT_TEMPLATE, KERNEL_IR, MODEL_IR, TOKENIZER, Manifest, Model
from infc.artifact.writer import list_files, staged, write_manifest
from infc.compiler.backends.cpu import start_cpu_build
from infc.compiler.backends.nvidia import build_cards
from infc.compiler.c_compiler import CCompiler
from infc.compiler.draft import check_same_tokens, footprint
from infc.compiler.frontend.checkpoint import locate
from infc.compiler.lowering import lower
from infc.compiler.options import check_options, resolve_targets
from infc.compiler.plan import Plan, make_plan
from infc.errors import InfcError
from infc.ir.graph import Module
from infc.ir.printer import print_module
from infc.passes.pipeline import run_passes
from infc.passes.settings import Settings
from infc.progress import Progress, silent
from infc.runtime.devices.processor import usable_cores

if TYPE_CHECKING:
    from infc.compiler.frontend.source import Source

PathLike = str | os.PathLike[str]


def compile(
    model: PathLike,
    target: str | Sequence[str] = "auto",
    output: PathLike | None = None,
    *,
    quant: str | None = None,
    kv: str = "f16",
    max_context: int | None = None,
    split: Sequence[int] | None = None,
    rope_scaling: Mapping[str, Any] | None = None,
    chat_template: PathLike | None = None,
    weights: str = "copy",
    draft: PathLike | None = None,
    deterministic: bool = False,
    dump: PathLike | None = None,
    keep_ptx: bool = False,
    progress: Progress = silent,
) -> Path:
    """Compile a hub `name[@revision]` or a checkpoint folder, and return the artifact's folder.

    The arguments are the flags of `infc compile`. `keep_ptx` also stores each GPU kernel's PTX.
    """
    check_options(quant, kv, weights, max_context)
    if draft == "builtin":
        raise InfcError(
            "Built-in draft heads are not supported. Give --draft a smaller model of the same family."
        )
    slots, compiler, name = resolve_targets(target), CCompiler(), _model_name(model)
    destination = Path(output or f"{name}.infc")
    if dump and Path(dump).resolve().is_relative_to(destination.resolve()):
        raise InfcError(
            "--dump is inside the artifact, which is replaced whole. Give it a folder of its own."
        )

    with staged(destination) as folder, _threads() as pool:
        copied = weights == "copy"
        checkpoint = locate(os.fspath(model), copied)
        draft_checkpoint = None if draft is None else locate(os.fspath(draft), copied)
        progress("Tracing the model", 0, 1)
        # These import torch, which takes seconds, so every quick check comes first.
        from infc.compiler.frontend.source import read_model
        from infc.compiler.weights import write_weights

        template = Path(chat_template) if chat_template else None
        source = read_model(checkpoint, copied, max_context, rope_scaling, template)
        settings = Settings(
            source.max_context, quant, source.formats, kv, slots, tuple(split) if split else None
        )
        parts = {}
        if draft and draft_checkpoint:
            small = read_model(draft_checkpoint, copied, context_cap=source.max_context)
            check_same_tokens(source, small)
            alone = Settings(small.max_context, quant, small.formats, kv, slots[:1])
            parts["draft"] = _part(_model_name(draft), small, alone, None, copied, "weights/draft")
            settings = replace(settings, draft=footprint(parts["draft"].plan.program))
        parts = {"model": _part(name, source, settings, dump, copied, "weights"), **parts}
        # A kernel's name is its hash, so the two programs share the kernels that are alike.
        functions = {each.name: each for part in parts.values() for each in part.plan.kernels.functions}
        kernels = [lower(function, source.max_context) for function in functions.values()]
        progress("Tracing the model", 1, 1)

        finish_cpu = start_cpu_build(kernels, folder, compiler, pool)
        cards = list({slot.name: slot.card for slot in slots if slot.card}.values())
        card_kernels = build_cards(kernels, cards, folder, keep_ptx, deterministic, pool, progress)
        for part in parts.values():
            write_weights(part.plan, part.source, part.module.constants, folder, compiler, pool, progress)
        cpu_kernels = finish_cpu()
        for file, text in (
            (MODEL_IR, print_module(parts["model"].module)),
            (KERNEL_IR, print_module(Module(tuple(functions.values())))),
            (TOKENIZER, source.text.tokenizer),
            (CHAT_TEMPLATE, source.text.chat_template),
        ):
            if text is not None:
                (folder / file).write_text(text, "utf-8")
        if dump:
            binaries = shutil.ignore_patterns("*.cubin", "*.so")
            shutil.copytree(folder / "kernels", Path(dump, "kernels"), ignore=binaries, dirs_exist_ok=True)

        tools = {"infc": __version__, "cc": compiler.version}
        manifest = Manifest(
            toolchain=tools | {package: version(package) for package in ("torch", "transformers", "triton")},
            model=parts["model"].description,
            draft=parts["draft"].description if "draft" in parts else None,
            deterministic=deterministic,
            programs={role: part.plan.program for role, part in parts.items()},
            cards=card_kernels,
            cpu=cpu_kernels,
            files=list_files(folder),
        )
        write_manifest(folder, manifest)
    return destination


@dataclass(frozen=True)
class _Part:
    """The model or its draft."""

    source: "Source"
    module: Module
    plan: Plan
    description: Model


def _part(
    name: str, source: "Source", settings: Settings, dump: PathLike | None, copied: bool, folder: str
) -> _Part:
    module = _transform(source.module, settings, dump)
    description = Model(
        name=name,
        architecture=source.architecture,
        vocabulary=module.functions[-1].results[1].type.size,
        max_context=source.max_context,
        stop_tokens=source.text.stop_tokens,
        special_tokens=source.text.special_tokens,
    )
    return _Part(source, module, make_plan(module, settings, not copied, folder), description)


def _model_name(model: PathLike) -> str:
    path = Path(model).expanduser().absolute()
    if path.is_dir() or path.is_file():
        path = Path(os.path.normpath(path.parent if path.is_file() else path))
        return path.name or "model"
    return re.sub(r"@.*", "", os.fspath(model)).rpartition("/")[2] or "model"


def _transform(module: Module, settings: Settings, dump: PathLike | None) -> Module:
    for number, (name, result) in enumerate(run_passes(module, settings)):
        if dump:
            Path(dump).mkdir(parents=True, exist_ok=True)
            Path(dump, f"{number:02}-{name}.ir").write_text(print_module(result), "utf-8")
    return result


@contextmanager
def _threads() -> Iterator[Executor]:
    """They wait for Triton's processes and for `cc`, and run the quantiser, which releases the GIL."""
    pool = ThreadPoolExecutor(min(16, usable_cores()))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
