"""Quantised modules of arbitrary bits, and what libraries that are too heavy to install make of them."""

import hashlib

import numpy as np
import torch

OUTPUTS, INPUTS = 32, 128


def noise(name, dtype, *shape):
    """The same under every release of NumPy."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return torch.from_numpy(
        np.frombuffer(hashlib.shake_128(name.encode()).digest(size), dtype).reshape(shape).copy()
    )


def scales(*shape):
    return (noise("scales", "i2", *shape) / 2**20).half()


def gptq(bits, group, shuffled=False, mask=-1):
    groups = torch.arange(INPUTS, dtype=torch.int32) // group
    return {
        "qweight": noise("codes", "i4", INPUTS * bits // 32, OUTPUTS),
        "qzeros": noise("zeros", "i4", -(-INPUTS // group), OUTPUTS * bits // 32) & mask,
        "scales": scales(-(-INPUTS // group), OUTPUTS),
        "g_idx": groups[torch.arange(INPUTS) * 37 % INPUTS] if shuffled else groups,
    }


def awq(group):
    return {
        "qweight": noise("codes", "i4", INPUTS, OUTPUTS // 8),
        "qzeros": noise("zeros", "i4", INPUTS // group, OUTPUTS // 8),
        "scales": scales(INPUTS // group, OUTPUTS),
    }


def fp4(group):
    codes, exponents = (
        noise("codes", "u1", OUTPUTS, INPUTS // 2),
        noise("scales", "u1", OUTPUTS, INPUTS // group),
    )
    if group == 32:
        return {"weight": codes, "weight_scale": exponents % 16 + 112}
    groups = (exponents & 0xF7).view(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": groups, "weight_scale_2": torch.tensor(0.0123)}


def _gptq(bits, group, format="gptq"):
    return {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": group,
        "sym": False,
        "checkpoint_format": format,
    }


def _auto_round(bits, packing):
    return {
        "quant_method": "auto-round",
        "bits": bits,
        "group_size": 64,
        "sym": False,
        "packing_format": packing,
    }


# The mask keeps out the stored zero point of all ones, which those two libraries' writers cannot mean.
SAMPLES = {
    "autoawq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, awq(32)),
    "auto-gptq": (_gptq(4, 32), gptq(4, 32, True, 0x77777777)),
    **{f"gptqmodel {bits} v1": (_gptq(bits, 64), gptq(bits, 64, True)) for bits in (2, 3, 4, 8)},
    **{
        f"gptqmodel {bits} v2": (_gptq(bits, 32, "gptq_v2"), gptq(bits, 32, bits > 3))
        for bits in (2, 3, 4, 8)
    },
    "gptqmodel embedding": (_gptq(4, 32), gptq(4, 32, True)),
    "auto-round": (_auto_round(3, "auto_round"), gptq(3, 64)),
    "auto-round gptq": (_auto_round(4, "auto_round:auto_gptq"), gptq(4, 64, mask=0x77777777)),
    "auto-round awq": (_auto_round(4, "auto_round:auto_awq"), awq(64)),
    "modelopt nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, fp4(16)),
    "modelopt mxfp4": ({"quant_method": "modelopt", "quant_algo": "MXFP4"}, fp4(32)),
}


def fingerprint(values):
    """The last value, and a hash of them all."""
    values = np.ascontiguousarray(values, np.float32) + np.float32(0)
    return float(values[-1, -1]), hashlib.sha256(values).hexdigest()[:12]


# From autoawq 0.2.7.post3, auto-gptq 0.7.1, gptqmodel 7.7.0, auto-round 0.16.1 and nvidia-modelopt 0.49.0, each
# given the scales as fp32, so that it rounds no product.
FINGERPRINTS = {
    "autoawq": (-0.0015001296997070312, "178a3b7f63eb"),
    "auto-gptq": (-0.210205078125, "77ed6378e9bc"),
    "gptqmodel 2 v1": (0.0893096923828125, "b5bc2d5ebd40"),
    "gptqmodel 3 v1": (-0.0297698974609375, "32442a60996d"),
    "gptqmodel 4 v1": (0.059539794921875, "cac407f68ab3"),
    "gptqmodel 8 v1": (6.4005279541015625, "13c9fdc1b213"),
    "gptqmodel 2 v2": (-0.00011539459228515625, "d60b19e72bf2"),
    "gptqmodel 3 v2": (0.00011539459228515625, "be0806af4fb9"),
    "gptqmodel 4 v2": (0.0, "86cf9b383369"),
    "gptqmodel 8 v2": (0.090087890625, "374f19a12d04"),
    "gptqmodel embedding": (0.030029296875, "c147fa8f6867"),
    "auto-round": (0.0, "e251a191325f"),
    "auto-round gptq": (0.297698974609375, "43115d9f4ad1"),
    "auto-round awq": (0.0893096923828125, "d63c883d22c7"),
    "modelopt nvfp4": (8.855999946594238, "faddf9425635"),
    "modelopt mxfp4": (-0.046875, "ee5022d66137"),
}
