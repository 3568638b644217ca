"""Writes small models as quantised checkpoints. The model in memory gets the values that the files stand for."""

import json

import numpy as np
import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

import support


def in_words(numbers, bits):
    """Each row as a little-endian stream."""
    planes = np.asarray(numbers, np.uint8)[..., None] >> np.arange(bits, dtype="u1") & 1
    planes = planes.reshape(len(numbers), -1)
    planes = np.pad(planes, ((0, 0), (0, -planes.shape[1] % 32)))
    return torch.from_numpy(np.ascontiguousarray(np.packbits(planes, 1, "little")).view("i4"))


def _integers(shape, bits, group, symmetric, seed):
    """The arrays have a row for each input or group."""
    (outputs, inputs), generator, centre = shape, np.random.default_rng(seed), 1 << bits - 1
    groups = np.arange(inputs) // group
    groups = groups if seed is None else generator.permutation(groups)
    generator = np.random.default_rng([*shape, bits, seed or 0])
    grid = groups.max() + 1, outputs
    codes = generator.integers(0, 2 * centre, (inputs, outputs))
    zeros = centre + generator.integers(-1, 2, grid) * (not symmetric)
    scales = (generator.uniform(0.7, 1.3, grid) * generator.choice([-0.2, 0.2], grid) / centre).astype("f2")
    values = (codes - zeros[groups]).astype("f4") * scales[groups]
    return codes, zeros, torch.from_numpy(scales), groups, torch.from_numpy(values.T)


def gptq(shape, bits=4, group=32, symmetric=True, order=None):
    """`order` seeds the act-order."""
    codes, zeros, scales, groups, values = _integers(shape, bits, group, symmetric, order)
    tensors = {"qweight": in_words(codes.T, bits).T, "qzeros": in_words(zeros - 1, bits), "scales": scales}
    return tensors | {"g_idx": torch.from_numpy(groups).int()}, values


def awq(shape, group=32):
    def packed(numbers):
        return in_words(numbers.reshape(len(numbers), -1, 4, 2).swapaxes(2, 3), 4)

    codes, zeros, scales, _, values = _integers(shape, 4, group, False, None)
    return {"qweight": packed(codes), "qzeros": packed(zeros), "scales": scales}, values


def compressed(shape, group=32, order=None):
    codes, _, scales, groups, values = _integers(shape, 4, group, True, order)
    tensors = {
        "weight_packed": in_words(codes.T, 4),
        "weight_scale": scales.T,
        "weight_shape": torch.tensor(shape),
    }
    return tensors | {"weight_g_idx": torch.from_numpy(groups if order else groups * 0 - 1).int()}, values


def fp8(shape):
    codes = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 99).clamp(-448, 448)
    codes, scale = codes.to(torch.float8_e4m3fn), torch.tensor(0.0011)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}, codes.float() * scale


def write_quantized(folder, family, settings, quantize, shards=1, **changes):
    """`quantize(name, shape)` gives a module's tensors and values, or None. Shards take the tensors in turn."""
    kind, usual = support.FAMILIES[family]
    model = support.random_model(kind, usual | {"num_hidden_layers": 1} | changes)
    is_tied, tensors = model.config.tie_word_embeddings, model.state_dict()
    if is_tied:
        del tensors["lm_head.weight"]
    for name, module in model.named_modules():
        if not isinstance(module, torch.nn.Linear | torch.nn.Embedding | Conv1D):
            continue
        turn = torch.t if isinstance(module, Conv1D) else torch.clone
        if made := quantize(name, tuple(turn(module.weight).shape)):
            tensors.pop(f"{name}.weight", None)
            tensors |= {f"{name}.{word}": tensor for word, tensor in made[0].items()}
            if is_tied and name == "lm_head":
                module.weight = torch.nn.Parameter(made[1])
            else:
                module.weight.data = turn(made[1])
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps(model.config.to_dict() | {"quantization_config": settings})
    )
    files = [f"model-{index + 1:05}-of-{shards:05}.safetensors" for index in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    places = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        save_file(
            {name: tensors[name].contiguous() for name in tensors if places[name] == file}, folder / file
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return model
