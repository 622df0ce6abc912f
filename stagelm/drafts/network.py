"""The draft: one Llama layer over a hidden state and the embedding of the token that follows it.

Attribute names are those that servers load. It has no embedding, since it uses its target's. Training and drafting
differ only in which keys a query sees, so the layer is given in parts, and each of them puts its attention between.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, LlamaRotaryEmbedding, rotate_half

from stagelm.drafts.config import Config, as_llama
from stagelm.hardware import attention_for_any_shape


class Draft(nn.Module):
    t2d: Tensor  # [target vocabulary], whether the head covers a token
    d2t: Tensor  # [draft vocabulary], target id = i + d2t[i]

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, llama, size = config, as_llama(config), config["draft_vocab_size"]
        self.fc = nn.Linear(3 * llama.hidden_size, llama.hidden_size, bias=False)
        self.midlayer = Layer(config)
        self.norm = LlamaRMSNorm(llama.hidden_size, llama.rms_norm_eps)
        self.lm_head = nn.Linear(llama.hidden_size, size, bias=False)
        self.rotary = LlamaRotaryEmbedding(llama)
        self.register_buffer("t2d", torch.arange(llama.vocab_size) < size)
        self.register_buffer("d2t", torch.zeros(size, dtype=torch.long))

    def cover(self, counts: Tensor) -> None:
        """Let the head stand for the most frequent tokens. Of equals it takes the lower ids, which BPE made first."""
        ids = counts.argsort(descending=True, stable=True)[: len(self.d2t)].sort().values
        self.t2d.zero_().index_fill_(0, ids, True)
        self.d2t.copy_(ids - torch.arange(len(ids)))

    @property
    def target_ids(self) -> Tensor:
        return self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)

    def angles(self, positions: Tensor) -> Tensor:
        """[rows, cos and sin, 1, head size], in fp32."""
        return torch.stack(self.rotary(positions.float(), positions[None]), dim=2)[0, :, :, None]

    def step(self, embeddings: Tensor, hidden: Tensor, past: Tensor | None) -> tuple[Tensor, Tensor]:
        """Take in some positions after those of `past`. Returns the last one's output, and the longer past."""
        layer, start = self.midlayer, 0 if past is None else len(past)
        angles = self.angles(torch.arange(start, start + len(hidden), device=hidden.device))
        inputs = layer.inputs(embeddings, hidden)
        entries = layer.keys_and_values(inputs, angles)
        entries = entries if past is None else torch.cat([past, entries])
        keys, values = entries.permute(1, 2, 0, 3)[:, None]
        sharing = layer.queries(inputs[-1:], angles[-1:]).view(1, keys.shape[1], -1, keys.shape[3])
        with attention_for_any_shape(hidden.device):
            mixed = functional.scaled_dot_product_attention(sharing, keys, values, scale=1.0)
        return layer.output(hidden[-1:], mixed.reshape(1, -1)), entries


class Layer(nn.Module):
    """All inputs have one row for each position."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        llama = as_llama(config)
        assert llama.head_dim and llama.num_key_value_heads
        self.head_size, width = llama.head_dim, llama.hidden_size
        queries, keys = llama.num_attention_heads * self.head_size, llama.num_key_value_heads * self.head_size
        shapes = {"q": (2 * width, queries), "k": (2 * width, keys), "v": (2 * width, keys), "o": (queries, width)}
        self.self_attn = nn.ModuleDict({f"{name}_proj": nn.Linear(*to, bias=False) for name, to in shapes.items()})
        self.mlp = LlamaMLP(llama)
        self.input_layernorm = LlamaRMSNorm(width, llama.rms_norm_eps)
        self.hidden_norm = LlamaRMSNorm(width, llama.rms_norm_eps)
        self.post_attention_layernorm = LlamaRMSNorm(width, llama.rms_norm_eps)

    def inputs(self, embeddings: Tensor, hidden: Tensor) -> Tensor:
        return torch.cat([self.input_layernorm(embeddings), self.hidden_norm(hidden)], dim=-1)

    def queries(self, inputs: Tensor, angles: Tensor) -> Tensor:
        """[rows, heads, head size], scaled."""
        return _rotated(self._heads("q_proj", inputs), angles) * self.head_size**-0.5

    def keys_and_values(self, inputs: Tensor, angles: Tensor) -> Tensor:
        """[rows, 2, key heads, head size]."""
        return torch.stack([_rotated(self._heads("k_proj", inputs), angles), self._heads("v_proj", inputs)], dim=1)

    def output(self, hidden: Tensor, mixed: Tensor) -> Tensor:
        """The residual is the hidden state as it came, and the result goes on to the next step without a norm."""
        hidden = hidden + self.self_attn["o_proj"](mixed)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))

    def _heads(self, name: str, inputs: Tensor) -> Tensor:
        return self.self_attn[name](inputs).unflatten(1, (-1, self.head_size))


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.to(x.dtype).unbind(1)
    return x * cos + rotate_half(x) * sin
