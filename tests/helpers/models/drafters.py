"""Small EAGLE-3, DFlash and DFlash2 drafters, made and run by their reference implementations.

Those are the packages `speculators` and `dflash`, which `make setup` installs without their dependencies.
"""

import json
import sys
from functools import cache
from unittest.mock import MagicMock, patch

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import gguf_writer
import support

EPSILON = 2**-16
"""A GGUF file holds it exactly, so a drafter has the same kernels from either kind of file."""
LAYERS = support.COMMON | support.GROUPED | {"head_dim": 16, "rope_theta": 500.0, "rms_norm_eps": EPSILON}
SELECTOR = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 24, "selector_top_k": 5}
MASK_TOKEN = 299
_GGUF_NAMES = {
    "layers.": "blk.",
    "norm.": "output_norm.",
    "hidden_norm.": "enc.output_norm.",
    ".hidden_norm.": ".attn_norm_2.",
    ".attention_conv.base_kernel": ".attn_conv_base",
    ".attention_conv.kernel_projection": ".attn_conv_proj",
    ".mlp_conv.base_kernel": ".ffn_conv_base",
    ".mlp_conv.kernel_projection": ".ffn_conv_proj",
    "candidate_selector.predecessor_codebook": "selector_predecessor",
    "candidate_selector.successor_codebook": "selector_successor",
    "candidate_selector.hidden_projection": "selector_hidden",
}


@cache
def _speculators():
    """Only its loader of training data needs the two packages that are left out."""
    absent = {name: MagicMock() for name in ("datasets", "hs_connectors") if name not in sys.modules}
    sys.modules.update(absent)
    try:
        return pytest.importorskip("speculators")
    finally:
        for name in absent:
            del sys.modules[name]


def _randomize(module, spread=0.15):
    torch.manual_seed(1)
    for name, tensor in module.named_parameters():
        tensor.data.normal_(float(name.endswith("weight") and tensor.ndim == 1), spread)
    return module.eval()


def _save(folder, config, tensors):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")
    return folder


def _fit(parameters, loss, steps):
    optimizer = torch.optim.Adam([each.requires_grad_() for each in parameters], lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def _save_gguf(path, architecture, model, layers, keys, quantized=False, **tensors):
    """With the names and keys of llama.cpp's converter. `layers` is their config."""
    own = {"block_count": layers.num_hidden_layers, "attention__key_length": 16, "rope__freq_base": 500.0}
    metadata = gguf_writer.metadata_of(architecture, **own, attention__layer_norm_rms_epsilon=EPSILON, **keys)
    for name, data in gguf_writer.tensors_of(model, "llama" if architecture == "eagle3" else "qwen3").items():
        for theirs, ours in _GGUF_NAMES.items():
            name = name.replace(theirs, ours) if name.startswith(theirs) or theirs[0] == "." else name
        if quantized and data.ndim == 2 and data.shape[1] % 32 == 0:
            data = gguf.quantize(data, kind := gguf.GGMLQuantizationType.Q8_0), kind
        if not name.startswith(("verifier_", "embed_tokens")):
            tensors[name] = data
    return gguf_writer.write(path, metadata | {"tokenizer.ggml.mask_token_id": MASK_TOKEN}, tensors)


class _Drafter:
    def __init__(self, target):
        self.target = target.requires_grad_(False)

    def taps(self, tokens, layers):
        states = self.target(torch.tensor([tokens]), use_cache=False, output_hidden_states=True).hidden_states
        return torch.cat([states[layer] for layer in layers], -1)

    def choose(self, known, logits):
        """The greedy tokens for these rows of logits, after the known tokens."""
        return logits.argmax(-1).tolist()


class Eagle3(_Drafter):
    """`tokens` are those that it can draft. With `own_embedding`, its embedding is not the model's."""

    def __init__(self, target, tokens=None, layers=None, own_embedding=False, **settings):
        super().__init__(target)
        package, vocabulary = _speculators(), target.config.vocab_size
        self.tokens = torch.tensor(sorted(tokens or range(vocabulary)))
        own = LAYERS | {"model_type": "llama", "num_hidden_layers": 1} | (layers or {})
        config = package.Eagle3SpeculatorConfig(
            transformer_layer_config=own, draft_vocab_size=len(self.tokens), **settings
        )
        config.transformer_layer_config._attn_implementation = "eager"
        # Each draft token reads the state of the one before, and larger matrices would magnify its rounding.
        self.model = model = _randomize(package.Eagle3DraftModel(config), spread=0.1)
        if not own_embedding:
            model.embed_tokens.weight.data = target.get_input_embeddings().weight.clone()
        if model.d2t is not None:
            model.d2t[:], model.t2d[self.tokens] = self.tokens - torch.arange(len(self.tokens)), True
        count = target.config.num_hidden_layers
        self.layers = config.eagle_aux_hidden_state_layer_ids or [2, count // 2, count - 3]
        self._own, self._settings = own, settings

    def save(self, folder):
        self.model.save_pretrained(folder)
        return folder

    def save_original(self, folder):
        """As EAGLE's authors and SpecForge do: a Llama's config, a `midlayer`, and no embedding."""
        config = self._own | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": len(self.tokens)}
        tensors = {
            name.replace("layers.0.", "midlayer."): tensor
            for name, tensor in self.model.state_dict().items()
            if not name.startswith(("verifier_", "embed_tokens."))
        }
        return _save(folder, config | {"eagle_config": self._settings}, tensors)

    def save_gguf(self, path, **options):
        layers, keys = (
            self.model.config.transformer_layer_config,
            {"target_layers": self.layers} | self._settings,
        )
        with patch.object(self.model.config, "head_dim", layers.head_dim, create=True):
            return _save_gguf(path, "eagle3", self.model, layers, keys, d2t=self.tokens.numpy(), **options)

    def _unrolled(self, tokens, hidden, steps):
        """For each step, each row's logits. Row t of step s has read the model up to t, and the token t + s + 1."""
        ids, found = torch.tensor([tokens[1:]]), []
        with self.model.lm_head.register_forward_hook(lambda _, given, logits: found.append(logits[0])):
            self.model(hidden[:, :-1], ids, torch.zeros_like(ids), ttt_steps=steps)
        return found

    @torch.no_grad()
    def logits(self, known, drafts):
        """The logits after the known tokens and after each draft, with -inf for the tokens that it lacks."""
        tokens = [*known, *drafts]
        steps = self._unrolled(tokens, self.taps(tokens, self.layers), len(drafts) + 1)
        logits = np.full((len(steps), self.target.config.vocab_size), -np.inf, np.float32)
        logits[:, self.tokens] = torch.stack([step[len(known) - 2] for step in steps])
        return logits

    def drafts(self, known, count):
        drafts = []
        for _ in range(count):
            drafts.append(int(self.logits(known, drafts)[-1].argmax()))
        return drafts

    def train(self, tokens, first, steps):
        """Teach it to draft a text from the position `first` on."""
        hidden, own = self.taps(tokens, self.layers), torch.searchsorted(self.tokens, torch.tensor(tokens))

        def loss():
            unrolled = enumerate(self._unrolled(tokens, hidden, 4))
            cross_entropy = torch.nn.functional.cross_entropy
            return sum(
                cross_entropy(rows[first - 2 : -1 - step], own[first + step :]) for step, rows in unrolled
            )

        _fit([each for name, each in self.model.named_parameters() if "embed" not in name], loss, steps)
        return self


class DFlash(_Drafter):
    """With the keys of `SELECTOR` it is DFlash2."""

    def __init__(self, target, layers=None, **settings):
        super().__init__(target)
        self.package, self.has_selector = pytest.importorskip("dflash.model"), "selector_rank" in settings
        kind = self.package.DFlash2DraftModel if self.has_selector else self.package.DFlashDraftModel
        own = {"mask_token_id": MASK_TOKEN, "block_size": 6} | settings
        config = transformers.Qwen3Config(
            **LAYERS | (layers or {}), num_target_layers=target.config.num_hidden_layers, dflash_config=own
        )
        self.model, self._scale = _randomize(kind(config)), settings.get("input_embedding_scale", 1)
        # DFlash2's convolutions multiply its states by themselves. With larger matrices, rounding them to fp16 moves
        # even the reference's logits by 0.05. Its codebooks are large enough to overrule the logits.
        for name, tensor in self.model.named_parameters() if self.has_selector else ():
            tensor.data *= 4 if "codebook" in name else 0.4 if tensor.ndim == 2 else 1

    def save(self, folder):
        self.model.save_pretrained(folder)
        return folder

    def save_gguf(self, path, **options):
        config, names = (
            self.model.config,
            {"input_embedding_scale": "embedding_scale", "output_multiplier": "logit_scale"},
        )
        keys = {
            names.get(name, name): value for name, value in config.dflash_config.items() if "_id" not in name
        }
        keys |= {
            "target_layers": [layer + 1 for layer in self.model.target_layer_ids],
            "attention__causal": getattr(config, "is_causal", None),
            "attention__sliding_window": config.sliding_window,
            "attention__sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
        }
        return _save_gguf(path, "dflash", self.model, config, keys, **options)

    def _context(self, tokens):
        return self.taps(tokens, [layer + 1 for layer in self.model.target_layer_ids])

    def _hidden(self, context, anchors, positions, mask=None):
        """The last states of a block after each anchor. `positions` are those of the context and the block."""
        blocks = torch.full((len(anchors), positions.shape[1] - context.shape[1]), MASK_TOKEN)
        blocks[:, 0] = anchors
        embedded = self.target.get_input_embeddings().weight[blocks] * self._scale
        return self.model(positions, mask, embedded, context.expand(len(anchors), -1, -1))[:, 1:]

    def _block(self, known, count):
        return self._hidden(
            self._context(known[:-1]), torch.tensor(known[-1:]), torch.arange(len(known) + count)[None]
        )

    @torch.no_grad()
    def logits(self, known, drafts):
        """The logits of a block with one mask more than there are drafts."""
        return self.model.compute_logits(self._block(known, len(drafts) + 1), self.target.lm_head)[0].numpy()

    @torch.no_grad()
    def choose(self, known, logits):
        if not self.has_selector:
            return super().choose(known, logits)
        hidden, anchor = self._block(known, len(logits)), torch.tensor(known[-1:])
        return self.model.candidate_selector.select(hidden, torch.tensor(logits)[None], anchor, 0)[0][
            0
        ].tolist()

    def drafts(self, known, count):
        return self.choose(known, self.logits(known, [0] * (count - 1)))

    def train(self, tokens, first, steps):
        """Teach it to draft a text from the position `first` on. Its layers have to be alike and bidirectional."""
        text, size, context = torch.tensor(tokens), self.model.block_size, self._context(tokens)
        blocks = torch.arange(first - 1, len(tokens) - size)[:, None] + torch.arange(size)
        earlier = torch.arange(len(tokens)).expand(len(blocks), -1)
        positions, window = torch.cat([earlier, blocks], 1), self.model.config.sliding_window or len(tokens)
        is_known = torch.cat([earlier < blocks[:, :1], blocks >= 0], 1)[:, None]
        mask = (is_known & (blocks[..., None] - positions[:, None] < window))[:, None]

        def loss():
            hidden = self._hidden(context, text[blocks[:, 0]], positions, mask)
            logits = self.model.compute_logits(hidden, self.target.lm_head)
            if self.has_selector:
                selector = self.model.candidate_selector
                before = selector.predecessor_codebook(text[blocks[:, :-1]]) * selector.hidden_projection(
                    hidden
                )
                logits = logits + before @ selector.successor_codebook.weight.T
            return torch.nn.functional.cross_entropy(logits.mT, text[blocks[:, 1:]])

        _fit(self.model.parameters(), loss, steps)
        return self
