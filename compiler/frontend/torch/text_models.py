"""Gives a head to the text models for which transformers has one only beside a vision tower."""

from typing import Any

import torch
import transformers
from transformers import conversion_mapping
from transformers.modeling_outputs import CausalLMOutput

WHOLE_MODELS = {"glm5_next_text": "glm5_next"}
"""Each such text model's multimodal one, whose logits are a plain product with the last hidden state."""


def generates_text(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.model_type in WHOLE_MODELS


def causal_model(config: Any, **options: Any) -> Any:
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM.from_config(config, **options)
    text = transformers.AutoModel.from_config(config, **options)

    class WithHead(transformers.PreTrainedModel):
        base_model_prefix = "model"
        _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

        def __init__(self) -> None:
            super().__init__(text.config)
            self.model = text
            self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
            self.post_init()

        def forward(self, input_ids: Any, **inputs: Any) -> Any:
            outputs = self.model(inputs_embeds=self.model.get_input_embeddings()(input_ids), **inputs)
            return CausalLMOutput(logits=self.lm_head(outputs.last_hidden_state))

    # Its tensors have the names that the whole model's checkpoints give them.
    WithHead.__name__ = f"{type(text).__name__}WithHead"
    renamings = conversion_mapping.get_checkpoint_conversion_mapping(WHOLE_MODELS[config.model_type])
    conversion_mapping.register_checkpoint_conversion_mapping(WithHead.__name__, renamings, overwrite=True)
    return WithHead()
