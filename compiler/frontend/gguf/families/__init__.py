"""The architectures that compile from GGUF. Each has a `Family` in the file of its group."""

from infc.compiler.frontend.gguf.families import (
    cohere,
    delta_net,
    ernie,
    gemma,
    glm,
    gpt,
    granite,
    hybrids,
    latent,
    llama,
    olmo,
    others,
    qwen,
    qwen4,
    sparse,
)

_GROUPS = (
    *(cohere, delta_net, ernie, gemma, glm, gpt, granite, hybrids),
    *(latent, llama, olmo, others, qwen, qwen4, sparse),
)
FAMILIES = {name: family for group in _GROUPS for name, family in group.FAMILIES.items()}
"""By `general.architecture`."""
