"""The tokens that llama.cpp knows by their text, since a file has room for few of a model's special ones."""

ENDINGS = frozenset(
    {
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|im_end|>",
        "<|ifm|im_end|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|eot|>",
    }
    | {"<|end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<end_of_turn>", "<end_of_utterance>"}
    | {"<eos>", "<turn|>", "<|tool_response>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["}
    | {"<\uff5cend\u2581of\u2581sentence\uff5c>"}
)
"""Each ends an answer, whatever type the file gives it."""
CONTROL_ENDINGS = frozenset(
    {"</s>", "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"}
    | {"<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"}
    | {"<|file_sep|>", "<|plamo:file_separator|>"}
)
"""Each ends an answer if it is a control token. Qwen and Gemma have `</s>` as a piece of HTML."""
FRAMES = frozenset(
    {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'}
    | {"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"}
)
"""Gemma 4's and gpt-oss's. Files mark them as text for llama.cpp's parsers, which would let a user write them."""
