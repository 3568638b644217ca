"""Finds a layer's experts in a checkpoint: in one tensor, in gpt-oss's MXFP4 blocks, or in a module each."""

from collections.abc import Mapping

from infc.artifact.schema.sources import TensorRef, WeightSource
from infc.compiler.frontend.common.imported_model import ExpertStack
from infc.compiler.frontend.huggingface.quantization.schemes import QUANTIZATION_REMEDY, QuantizationConfig
from infc.compiler.frontend.huggingface.quantization.tensors import (
    MatrixModule,
    Repacked,
    as_stored,
    is_quantized,
    repacked,
)
from infc.compiler.frontend.huggingface.tensor_names import find_tensor
from infc.errors import InfcError
from infc.files.safetensors import StoredTensor
from infc.weights.checkpoint_reader import CheckpointReader

_MIXTRAL = {"gate": "w1", "up": "w3", "down": "w2"}


def expert_layer(stack: ExpertStack, expert: int, word: str | None = None) -> MatrixModule:
    name = f"{stack.module}.{expert}.{word or f'{stack.part}_proj'}"
    return MatrixModule(name, "linear", stack.rows, stack.columns or 0, transposed=False, has_bias=False)


def find_stack(
    stack: ExpertStack,
    shape: tuple[int, ...],
    stored: Mapping[str, StoredTensor],
    modules: Mapping[str, Mapping[str, StoredTensor]],
    quantization: QuantizationConfig,
    sources: CheckpointReader,
) -> Repacked:
    """`shape` is that of the stack's parameter."""
    layout = {"expert_rows": stack.rows, "first_row": stack.first_row, "row_step": stack.row_step}
    if f"{stack.parameter}_blocks" in stored:
        return Repacked("mxfp4", _blocks(stack, stored).model_copy(update=layout))
    words = [
        word
        for word in (None, _MIXTRAL[stack.part])
        if modules.get(f"{expert_layer(stack, 0, word).name}.weight")
    ]
    if not (words and stack.columns):
        whole = as_stored(find_tensor(stored, [stack.parameter], shape))
        return Repacked(
            whole.format, whole.recipe.model_copy(update=layout | {"transposed": stack.transposed})
        )

    def member(expert: int) -> Repacked:
        layer = expert_layer(stack, expert, words[0])
        if is_quantized(tensors := modules.get(f"{layer.name}.weight", {})):
            return repacked(layer, tensors, quantization, sources)
        return as_stored(find_tensor(stored, [f"{layer.name}.weight"], (layer.outputs, layer.inputs)))

    first, *_ = members = list(map(member, range(stack.experts)))
    for each in members:
        if each.format != first.format or each.column_places is not None:
            how = (
                "in act-order"
                if each.format == first.format
                else f"{each.format}, where others are {first.format}"
            )
            raise InfcError(
                f"The expert {each.recipe.tensor} is {how}, which infc does not read. {QUANTIZATION_REMEDY}"
            )
    together = {"expert_rows": stack.rows, "members": tuple(each.recipe for each in members)}
    return Repacked(first.format, first.recipe.model_copy(update=together))


def _blocks(stack: ExpertStack, stored: Mapping[str, StoredTensor]) -> WeightSource:
    groups = stack.experts, stack.rows * (1 if stack.part == "down" else 2), (stack.columns or 0) // 32
    for suffix, shape in ("blocks", (*groups, 16)), ("scales", groups):
        tensor = stored.get(name := f"{stack.parameter}_{suffix}")
        if not tensor or (tensor.dtype, tensor.shape) != ("U8", shape):
            raise InfcError(
                f"The checkpoint should have the tensor {name}, of U8 {list(shape)}. Use the config.json that came "
                "with these weights."
            )
    codes, scales = (stored[f"{stack.parameter}_{suffix}"] for suffix in ("blocks", "scales"))
    parts = {"scales": TensorRef(file=scales.path.name, tensor=scales.name)}
    return WeightSource(file=codes.path.name, tensor=codes.name, encoding="fp4", format="mxfp4", parts=parts)
