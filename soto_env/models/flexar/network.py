"""The FlexAR transformer (Bachmann et al. 2025, "FlexTok").

Shapes: B rows, T positions, D width, H heads of size d, M text positions of width E, V words.
"""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from soto_env.models.flexar.config import Activation, FlexARConfig, Norm
from soto_env.models.linear import Linear


class Context(Protocol):
    """What the blocks attend to: the whole sequence in training, a cache in decoding.

    Arguments and results are [B, T, H, d].
    """

    def attend_tokens(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        """Attend causally to these positions and any before them."""

    def attend_text(self, layer: int, q: Tensor) -> Tensor:
        """Attend to each row's prompt."""


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, scale: float | None = None, causal: bool = False
) -> Tensor:
    """Attend from q [B, T, H, d] to k and v [B, S, H, d], under a `mask` [B, S] or [B, T, S]."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    mask = None if mask is None else mask[:, None] if mask.ndim == 3 else mask[:, None, None]
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale).transpose(1, 2)


def _norm(norm: Norm | None, width: int) -> nn.Module:
    if norm is None:
        return nn.Identity()
    if norm.kind == "rms":
        return nn.RMSNorm(width, norm.eps, elementwise_affine=norm.gain)
    layer = nn.LayerNorm(width, norm.eps, bias=norm.bias)
    if not norm.gain:
        layer.register_parameter("weight", None)
    return layer


class MLP(nn.Module):
    """Two layers. When gated, `fc1` computes the gate and the value together."""

    def __init__(self, widths: tuple[int, int, int], activation: Activation, *, gated: bool, bias: bool) -> None:
        super().__init__()
        inputs, hidden, outputs = widths
        self.gated = gated
        self.fc1 = Linear(inputs, 2 * hidden if gated else hidden, bias=bias)
        self.act = {"silu": nn.SiLU(), "gelu": nn.GELU(), "gelu_tanh": nn.GELU("tanh")}[activation]
        self.fc2 = Linear(hidden, outputs, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        if not self.gated:
            return self.fc2(self.act(self.fc1(x)))
        gate, value = self.fc1(x).chunk(2, dim=-1)
        return self.fc2(self.act(gate) * value)


class SelfAttention(nn.Module):
    def __init__(self, config: FlexARConfig) -> None:
        super().__init__()
        self.heads, self.scale = config.heads, config.qk_scale
        self.qkv = Linear(config.width, 3 * config.width, bias=config.qkv_bias)
        self.q_norm = _norm(config.qk_norm, config.head_size)
        self.k_norm = _norm(config.qk_norm, config.head_size)
        self.proj = Linear(config.width, config.width, bias=config.bias)

    def forward(self, x: Tensor, context: Context, layer: int) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(-3)
        return self.proj(context.attend_tokens(layer, self.q_norm(q), self.k_norm(k), v, self.scale).flatten(-2))


class CrossAttention(nn.Module):
    def __init__(self, config: FlexARConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.q = Linear(config.width, config.width, bias=config.cross_qkv_bias)
        self.kv = Linear(config.width, 2 * config.width, bias=config.cross_qkv_bias)
        self.q_norm = _norm(config.cross_qk_norm, config.head_size)
        self.k_norm = _norm(config.cross_qk_norm, config.head_size)
        self.proj = Linear(config.width, config.width, bias=config.bias)

    def keys_values(self, text: Tensor) -> tuple[Tensor, Tensor]:
        k, v = self.kv(text).unflatten(-1, (2, self.heads, -1)).unbind(-3)
        return self.k_norm(k), v

    def forward(self, x: Tensor, context: Context, layer: int) -> Tensor:
        q = self.q_norm(self.q(x).unflatten(-1, (self.heads, -1)))
        return self.proj(context.attend_text(layer, q).flatten(-2))


class Block(nn.Module):
    def __init__(self, config: FlexARConfig) -> None:
        super().__init__()
        width, text = config.width, config.text_width is not None
        self.self_norm = _norm(config.norm, width)
        self.self_attn = SelfAttention(config)
        self.cross_norm = _norm(config.norm if text else None, width)
        self.cross_attn = CrossAttention(config) if text else None
        self.mlp_norm = _norm(config.norm, width)
        self.mlp = MLP((width, config.mlp_width, width), config.activation, gated=config.gated, bias=config.bias)

    def forward(self, x: Tensor, context: Context, layer: int) -> Tensor:
        x = x + self.self_attn(self.self_norm(x), context, layer)
        if self.cross_attn is not None:
            x = x + self.cross_attn(self.cross_norm(x), context, layer)
        return x + self.mlp(self.mlp_norm(x))


class _WholeSequence:
    def __init__(self, text: list[tuple[Tensor, Tensor]], mask: Tensor | None) -> None:
        self.text, self.mask = text, mask

    def attend_tokens(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        return attend(q, k, v, scale=scale, causal=True)

    def attend_text(self, layer: int, q: Tensor) -> Tensor:
        return attend(q, *self.text[layer], self.mask)


class FlexAR(nn.Module):
    """Predicts each image token from those before it and a prompt or class.

    `forward` is `head(hidden(inputs(embedding(tokens))))`. Call the pieces to train with tables of your own.

    `dtype` is that of attention and the MLPs. The residual stream, its norms and the head are float32, since
    logits in half precision would tie.
    """

    def __init__(self, config: FlexARConfig, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.config, self.dtype = config, dtype
        width, text = config.width, config.text_width
        self.embedding = nn.Embedding(config.vocab_size, width)
        self.start = nn.Parameter(torch.empty(1, 1, width))
        self.positions = nn.Parameter(torch.empty(config.max_length, width)) if config.positions else None
        self.classes = nn.Embedding(config.num_classes, width) if config.num_classes else None
        self.text_mlp = (
            MLP((text, text, width), config.text_activation, gated=False, bias=config.text_bias) if text else None
        )
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.final_norm = _norm(config.norm if config.final_norm else None, width)
        self.head_norm = _norm(Norm("layer", 1e-5, bias=True) if config.head_norm else None, width)
        self.head = Linear(width, config.vocab_size, bias=config.head_bias)
        self._initialise()
        for module in self.modules():
            if isinstance(module, SelfAttention | CrossAttention | MLP):
                module.to(dtype)

    def _initialise(self) -> None:
        # Layers keep the variance at any width, and those that write to the residual stream shrink with depth.
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif not name.startswith(("blocks", "text_mlp")) and parameter.ndim > 1:
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith(("proj.weight", ".mlp.fc2.weight")):
                nn.init.normal_(parameter, std=0.5 * (3 * self.config.depth * parameter.shape[1]) ** -0.5)
            elif parameter.ndim > 1:
                nn.init.normal_(parameter, std=parameter.shape[1] ** -0.5)

    def forward(
        self, tokens: Tensor, text: Tensor | None = None, mask: Tensor | None = None, labels: Tensor | None = None
    ) -> Tensor:
        """Return logits [B, T + 1, V] for `tokens` [B, T]; position n predicts token n from those before it."""
        return self.head(self.hidden(self.inputs(self.embedding(tokens), labels), text, mask))

    def inputs(self, embedded: Tensor, labels: Tensor | None = None) -> Tensor:
        """Put the start vector before embedded tokens [B, T, D] and add positions, giving [B, T + 1, D].

        `labels` [B] are classes, or -1 for none.
        """
        start = self.start.expand(len(embedded), 1, -1)
        if self.classes is not None and labels is not None:
            start = start + (self.classes(labels.clamp(min=0)) * (labels >= 0)[:, None])[:, None]
        x = torch.cat([start, embedded], dim=1)
        return x if self.positions is None else x + self.positions[: x.shape[1]]

    def hidden(self, x: Tensor, text: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """Map `inputs` [B, T, D] to what the head reads [B, T, D].

        `text` [B, M, E] is the text encoder's output, and `mask` [B, M] marks its real positions, one or more a row.
        """
        keys_values = [] if text is None else self.text_keys_values(text)
        return self.trunk(x, _WholeSequence(keys_values, None if mask is None else mask.bool()))

    def trunk(self, x: Tensor, context: Context) -> Tensor:
        """Run the blocks and the final norms on [B, T, D]."""
        for layer, block in enumerate(self.blocks):
            x = block(x, context, layer)
        return self.head_norm(self.final_norm(x))

    def text_keys_values(self, text: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return each block's cross-attention keys and values [..., H, d] for the text encoder's output [..., E]."""
        assert self.text_mlp is not None, "a class-conditional FlexAR takes no text"
        text = self.text_mlp(text)
        return [layer.keys_values(text) for layer in self.blocks.modules() if isinstance(layer, CrossAttention)]
