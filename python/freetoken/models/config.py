"""What the decoder needs to know about a model. It is the same structure for every family."""

from dataclasses import dataclass

from freetoken.models.rope import RopeConfig


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    rope: RopeConfig | None  # None in a layer without position embeddings
    sliding_window: int  # NO_WINDOW for full attention
    is_moe: bool


@dataclass(frozen=True, kw_only=True)
class MoeConfig:
    """All sizes are zero in a dense model."""

    num_experts: int = 0
    top_k: int = 0  # experts per token
    intermediate_size: int = 0  # one expert's intermediate size
    renormalize: bool = False  # whether the weights of a token's experts are scaled to sum to 1


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: tuple[LayerConfig, ...]
    num_heads: int
    num_kv_heads: int
    head_dim: int
    attention_scale: float
    gelu: bool  # the MLP's activation is the tanh form of GELU, and not SiLU
    rms_norm_eps: float
    max_model_len: int  # the longest sequence that the model supports
    tie_word_embeddings: bool
    dtype: str | None  # the checkpoint's
    moe: MoeConfig

    qkv_bias: bool = False
    o_proj_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False  # an RMS norm of each query and key head, before RoPE
    post_norms: bool = False  # an RMS norm of each attention and MLP output, before it joins the residual stream
    norm_weight_offset: float = 0.0  # added to the stored weight of every RMS norm
    embedding_scale: float | None = None

    @property
    def num_active_params(self) -> int:
        """The number of weights that one token is multiplied by in a forward pass."""
        attention_width = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim  # q and o; k and v
        total_width = self.vocab_size
        for layer in self.layers:
            intermediate_size = self.moe.top_k * self.moe.intermediate_size if layer.is_moe else self.intermediate_size
            total_width += attention_width + 3 * intermediate_size  # gate, up and down
        return self.hidden_size * total_width

    @property
    def kv_elements_per_token(self) -> int:
        """The number of elements that one token takes in the KV cache, over all layers."""
        return 2 * len(self.layers) * self.num_kv_heads * self.head_dim
