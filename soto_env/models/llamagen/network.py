"""LlamaGen's transformer, under the checkpoint's names. The residual stream, norms and head are float32."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from soto_env.models.flexar.network import MLP, Context
from soto_env.models.linear import Linear
from soto_env.models.llamagen.config import LlamaGenConfig
from soto_env.models.rotary import rotate

EPS = 1e-5


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dtype: torch.dtype) -> None:
        super().__init__()

        def linears(**sizes: tuple[int, int]) -> nn.ModuleDict:
            return nn.ModuleDict({name: Linear(*size, bias=False, dtype=dtype) for name, size in sizes.items()})

        self.heads, hidden = heads, -(-(8 * width // 3) // 256) * 256
        self.attention = linears(wqkv=(width, 3 * width), wo=(width, width))
        self.feed_forward = linears(w1=(width, hidden), w3=(width, hidden), w2=(hidden, width))
        self.attention_norm, self.ffn_norm = nn.RMSNorm(width, EPS), nn.RMSNorm(width, EPS)

    def forward(self, x: Tensor, turns: Tensor | None, context: Context, layer: int) -> Tensor:
        qkv = self.attention["wqkv"](self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k = (qkv[:, :, :2] if turns is None else rotate(qkv[:, :, :2], turns).to(qkv.dtype)).unbind(2)
        x = x + self.attention["wo"](context.attend_tokens(layer, q, k, qkv[:, :, 2], None).flatten(-2))
        h, mlp = self.ffn_norm(x), self.feed_forward
        return x + mlp["w2"](F.silu(mlp["w1"](h)) * mlp["w3"](h))


class Classes(nn.Module):
    """The table's last row stands for no class."""

    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.embedding_table = nn.Embedding(count + 1, width)


class Captions(nn.Module):
    def __init__(self, length: int, text_width: int, width: int) -> None:
        super().__init__()
        self.cap_proj = MLP((text_width, width, width), "gelu_tanh", gated=False, bias=False)
        self.uncond_embedding = nn.Parameter(torch.empty(length, text_width))

    def forward(self, text: Tensor | None) -> Tensor:
        """Embed the encoder's output [M, E], or no prompt, beside its unconditional twin, as [M, 2, D].

        The authors pad on the left and mask both branches alike, so the twin is the end of the learnt table.
        """
        blank = self.uncond_embedding if text is None else self.uncond_embedding[-len(text) :]
        return self.cap_proj(torch.stack([blank if text is None else text.float(), blank], dim=1))


class LlamaGen(nn.Module):
    def __init__(self, config: LlamaGenConfig, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.config, self.dtype, width = config, dtype, config.width
        self.cls_embedding = (
            Captions(config.text_length, config.text_width, width)
            if config.text_width
            else Classes(config.num_classes, width)
        )
        self.tok_embeddings = nn.Embedding(config.vocab_size, width)
        self.layers = nn.ModuleList(Block(width, config.heads, dtype) for _ in range(config.depth))
        self.norm = nn.RMSNorm(width, EPS)
        self.output = Linear(width, config.vocab_size, bias=False)

    def trunk(self, x: Tensor, turns: Tensor, context: Context) -> Tensor:
        """Run the blocks on [B, G, D], whose rows have the rotary angles `turns` [B, d / 2, 2]."""
        for layer, block in enumerate(self.layers):
            x = block(x, turns[:, None, None, None], context, layer)
        return self.norm(x)
