"""Adapters that PEFT saves, and its logits for them."""

import copy
import json
import warnings

import numpy as np
from safetensors.numpy import save_file

import support
from infc.artifact.step import Step

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
EVERYTHING = [
    "embed_tokens",
    "lm_head",
    *(f"{each}_proj" for each in ("q", "k", "v", "o", "gate", "up", "down")),
]
WIDE = {"target_modules": EVERYTHING, "r": 4, "lora_alpha": 8}
SPARSE = {
    "target_modules": ["q_proj", "v_proj", "up_proj"],
    "layers_to_transform": [1],
    "r": 3,
    "lora_alpha": 2,
    "use_rslora": True,
    "rank_pattern": {"v_proj": 70},
    "alpha_pattern": {r"layers\.1\.mlp\.up_proj": 5},
}


def save_adapter(model, folder, dtype="float32", **settings):
    """Returns PEFT's model."""
    import peft
    import torch

    with warnings.catch_warnings(action="ignore"):
        tuned = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**settings)).eval()
        generator = torch.Generator().manual_seed(settings.get("r", 0))
        for name, parameter in tuned.named_parameters():
            if "lora_" in name:
                values = 0.1 * torch.randn(parameter.shape, generator=generator)
                parameter.data = values.to(getattr(torch, dtype))
        tuned.save_pretrained(folder)
    return tuned.float()


def write_adapter(folder, tensors=None, **settings):
    """One for the small Llama's first queries, with no PEFT. A tensor of None is left out."""
    generator = np.random.default_rng(0)
    shapes = {f"{QUERY}.lora_A.weight": (2, 64), f"{QUERY}.lora_B.weight": (64, 2)}
    usual = {name: generator.standard_normal(shape, np.float32) / 8 for name, shape in shapes.items()}
    folder.mkdir()
    kept = {name: values for name, values in (usual | (tensors or {})).items() if values is not None}
    save_file(kept, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2} | settings))
    return folder


def mixed_steps(prompts, chunk):
    """As `ragged_steps`, where each prompt's index is its adapter."""
    for live, step in support.ragged_steps(prompts, chunk):
        chunks = (each._replace(adapter=index) for index, each in zip(live, step.chunks, strict=True))
        yield live, Step(tuple(chunks))


def assert_matches(pipeline, models, lengths, chunk):
    """The tolerance is that of the base alone, whose cache is f16."""
    prompts, errors = support.sequences(*lengths), []
    expected = [support.reference_logits(*each) for each in zip(models, prompts, strict=True)]
    for live, step in mixed_steps(prompts, chunk):
        pipeline.run(step)
        for sample, (index, own) in enumerate(zip(live, step.chunks, strict=True)):
            errors.append(np.abs(pipeline.logits(sample) - expected[index][own.end - 1]).max())
    assert np.max(errors) < 2e-2


def finished(model, lora, **options):
    """The parts of a build, with no kernels."""
    from infc.compiler.build import Build
    from infc.compiler.programs import trace_programs

    return trace_programs(Build(model, "cpu", lora=lora, **options).inputs, None)


def evaluated(part, prompts):
    """The last logits of each prompt under its own adapter, from the finished IR."""
    from infc.formats.packing import pack_dense
    from infc.formats.weights import FORMATS
    from infc.ir.evaluator import Evaluator

    def weight(op):
        values = part.module.constants.get(op["name"])
        if values is None:
            values = support.source_values(part.checkpoint.folder.path, part.source, op)
        if (places := part.source.column_places.get(op.attributes.get("tensor"))) is not None:
            values = values[:, np.argsort(places)]
        return values if op["dtype"] == "f32" else pack_dense(FORMATS["f32"], values)

    [(_, step)] = mixed_steps(prompts, max(map(len, prompts)))
    return Evaluator(weight, 256).run(part.module, step)[-1]
