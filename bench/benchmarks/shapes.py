"""The named models, matrices and formats."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Model:
    """An MoE layer. The defaults are a renormalised softmax and SwiGLU."""

    name: str
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    scoring: str = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    groups: tuple[int, int] = (1, 1)  # all, and those kept
    vector: str | None = None  # which of `Routing`'s arguments is a tensor [E]
    activation: str = "silu"
    swiglu: tuple[float, float, float] | None = None  # limit, alpha and up's offset
    biases: bool = False
    interleaved: bool = False
    weight_on_input: bool = False

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        return self.hidden, self.intermediate, self.experts, self.top_k

    @property
    def plain(self) -> bool:
        return self == Model(self.name, *self.sizes)

    @property
    def matrices(self) -> tuple["Matrix", "Matrix"]:
        width = self.intermediate * (1 if self.activation == "relu2" else 2)
        return (
            Matrix(f"{self.name}-up", self.hidden, width, self.experts),
            Matrix(f"{self.name}-down", self.intermediate, self.hidden, self.experts),
        )


@dataclass(frozen=True)
class Matrix:
    """Weights [groups, N, K]."""

    name: str
    k: int
    n: int
    groups: int

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.k, self.n, self.groups


# The values that share a scale, in INT4's formats. None stands for a whole row.
INT4_GROUPS = {"int4": 128, "int4-g32": 32, "int4-row": None}


def stored_format(format: str) -> str:
    """The weights' format. A layer's may end in the bits of its activations."""
    return format.removesuffix("-a8").removesuffix("-a16")


def takes_fp8_activations(format: str) -> bool:
    return format == "fp8" or format.endswith("-a8")


_BIAS = "selection_bias"
_MODELS = (
    Model("qwen3.5-35b", 2048, 512, 256, 8),
    Model("qwen3-30b", 2048, 768, 128, 8),
    Model("deepseek-v3-tp8", 7168, 256, 256, 8),  # softmax, so that every peer can run it
    Model("mixtral", 4096, 14336, 8, 2),
    Model("gpt-oss", 2880, 2880, 128, 4, vector="logit_bias", swiglu=(7, 1.702, 1), biases=True,
          interleaved=True),
    Model("deepseek-v3", 7168, 2048, 256, 8, "sigmoid", scale=2.5, groups=(8, 4), vector=_BIAS),
    Model("deepseek-v4-flash", 4096, 2048, 256, 6, "sqrt_softplus", scale=1.5, vector=_BIAS,
          swiglu=(10, 1, 0)),
    Model("kimi-k2", 7168, 2048, 384, 8, "sigmoid", scale=2.827, vector=_BIAS),
    Model("llama4-scout", 5120, 8192, 16, 1, "sigmoid", renormalize=False, weight_on_input=True),
    Model("glm-4.5-air", 4096, 1408, 128, 8, "sigmoid", vector=_BIAS),
    Model("gemma-4-26b", 2816, 704, 128, 8, vector="scale", activation="gelu_tanh"),
    Model("olmoe", 2048, 1024, 64, 8, renormalize=False),
    Model("granite-3.1-1b", 1024, 512, 32, 8),
    Model("nemotron-3-super", 1024, 2688, 512, 22, "sigmoid", scale=5.0, vector=_BIAS,
          activation="relu2"),
    Model("gpt-oss-plain", 2880, 2880, 128, 4),
    Model("kimi-k2-tp8", 7168, 256, 384, 8),
    Model("deepseek-v4-flash-tp4", 4096, 512, 256, 6),
    Model("deepseek-v3-ep8", 7168, 2048, 32, 8),
    Model("deepseek-v3-ep32", 7168, 2048, 8, 8),
    Model("wide128", 3584, 4736, 128, 8),
)  # fmt: skip
MODELS = {model.name: model for model in _MODELS}
GATED_SHARED_EXPERT = {"qwen3.5-35b"}

_MATRICES = (
    Matrix("llama4-up", 5120, 8192, 16),
    Matrix("llama4-down", 8192, 5120, 16),
    *(matrix for model in _MODELS for matrix in model.matrices),
)
MATRICES = {matrix.name: matrix for matrix in _MATRICES}

# The rows of a training batch, for the matrices that the GEMMs run on by default.
TRAINING_ROWS = {
    "llama4-up": 16640,
    "llama4-down": 16640,
    "qwen3-30b-up": 65536,
    "qwen3-30b-down": 65536,
    "deepseek-v3-ep8-up": 4096,
}
