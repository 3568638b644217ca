"""NumPy's types for the number formats, by name."""

import numpy as np

_NATIVE = {"f64": "f8", "f32": "f4", "f16": "f2", "int8": "i1"} | {
    f"{kind}{8 * size}": f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)
}
_NARROW = {"bf16": "bfloat16", "fp8": "float8_e4m3fn", "f8_e4m3": "float8_e4m3fn"}


def numpy_type(name: str) -> np.dtype:
    if name in _NATIVE:
        return np.dtype(_NATIVE[name])
    # This import takes most of a second, and answering a prompt never needs it.
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, _NARROW[name]))
