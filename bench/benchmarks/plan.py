"""The ops that can be timed, their defaults, and the presets."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .shapes import INT4_GROUPS, MATRICES, MODELS, TRAINING_ROWS, Matrix, Model, stored_format

Key = tuple[str, str, str, int]


@dataclass(frozen=True)
class Op:
    title: str
    formats: Sequence[str]
    shapes: Sequence[str]
    sizes: Sequence[int] = ()  # none: a training batch
    unit: str = "tokens"  # ops that count anything else take matrices, and not models
    adapter: str = ""  # another op, whose adapters serve this one too


_WEIGHTS = ("bf16", "fp16", "fp8", "nvfp4", "mxfp4", "int4", "int4-g32")
_EXPERTS = (*_WEIGHTS, "fp8-a16", "mxfp4-a8", "int4-a8")
_PRODUCTS = ("bf16", "fp16", "fp8", "fp8-row", "fp8-row-precise")
_EAGER = ("modules-forward", "modules-step", "stacked-forward", "stacked-step")
_LAYERS = ("qwen3.5-35b", "qwen3-30b", "deepseek-v3-tp8", "mixtral", "gpt-oss")
_TRAINED = ("qwen3.5-35b", "qwen3-30b", "mixtral")
_ROUTERS = ("deepseek-v3", "kimi-k2")
_GEMMS = tuple(TRAINING_ROWS)
_TILED = ("qwen3.5-35b-up", "qwen3.5-35b-down")
_DECODE = (1, 8, 64)
_TOKENS = (*_DECODE, 512, 8192)
_SWEEP = sorted((*(2**power for power in range(16)), 17, 65, 96, 129))
_TILES = (1, 2, 4, 8, 16, 64, 256, 1024, 4096)

OPS = {
    "layer": Op("The whole layer", _EXPERTS, _LAYERS, _TOKENS),
    "experts": Op("The layer without its router", _EXPERTS, _LAYERS[:1], _TOKENS),
    "sweep": Op("The layer on growing parts of one batch", _EXPERTS, _LAYERS[:1], _SWEEP),
    "selection": Op(
        "An NVFP4 layer on equal tokens", ("softmax", "grouped"), ("deepseek-v3-tp8",), _DECODE
    ),
    "host": Op("The host's time to queue a layer", _EXPERTS, _LAYERS[:1], _DECODE),
    "block": Op("The layer with a shared expert", _EXPERTS, _LAYERS[:1], (*_DECODE, 8192)),
    "skew": Op(
        "The layer under skewed routing", _EXPERTS, ("qwen3-30b",), (64, 512), adapter="layer"
    ),
    "rank": Op("One of eight ranks' experts", _EXPERTS, ("deepseek-v3-ep8",), (64, 4096)),
    "masked": Op(
        "A masked layout, by an expert's tokens", _WEIGHTS[2:], ("deepseek-v3-ep32",), (16, 128)
    ),
    "train": Op("Forward and backward", _EXPERTS, _TRAINED, (8192,)),
    "train-fp8": Op("Forward and backward in FP8", ("bf16",), _TRAINED[1:], (8192,)),
    "lora": Op("Forward and backward to adapters", _WEIGHTS, ("qwen3-30b",), (4096,)),
    "eager": Op("Autograd on, with the host's time", _EAGER, ("mixtral",), (8192,)),
    "router": Op("Router GEMM", ("bf16", "fp32"), _ROUTERS, (1, 2, 4, 8, 12, 16)),
    "route": Op("Router GEMM and selection", ("bf16", "fp16"), _LAYERS, (1, 8, 16)),
    "gemm": Op(
        "Grouped GEMM", (*_PRODUCTS, "dgrad", "wgrad", "skewed", "sparse"), _GEMMS, unit="rows"
    ),
    "group-gemm": Op("moe_group_gemm on 16-bit activations", _WEIGHTS, _GEMMS, unit="rows"),
    "quantize": Op("Quantising BF16", ("fp8", "fp8-row", "nvfp4"), _GEMMS, unit="rows"),
    "hgemm": Op("hgemm", ("fp16", "bf16"), ("wide128-up",), (1, 4, 8, 32), "rows"),
    "tiles": Op("NVFP4 tile GEMM", ("64-row", "16-row"), _TILED, _TILES, "tiles"),
}


@dataclass(frozen=True)
class Row:
    op: str
    shape: Model | Matrix
    format: str
    size: int

    @property
    def key(self) -> Key:
        return self.op, self.shape.name, self.format, self.size

    def __str__(self) -> str:
        return "/".join(map(str, self.key))

    @property
    def obstacle(self) -> str | None:
        """Why this row cannot exist, if it cannot."""
        shape = self.shape
        step = ({"nvfp4": 16, "mxfp4": 32} | INT4_GROUPS).get(stored_format(self.format)) or 1
        step = {"selection": 16, "tiles": 64}.get(self.op, step)
        if isinstance(shape, Model):
            if shape.hidden % step or shape.intermediate % step:
                return f"H and I must be multiples of {step}"
            if self.format == "grouped" and (shape.experts % 16 or 2 * shape.top_k > shape.experts):
                return "E must be a multiple of 16, and at least twice top-k"
            if self.op in ("block", "rank", "masked") and not shape.plain:
                return "this op takes only softmax routing and SwiGLU"
            if self.format.startswith("modules") and not shape.plain:
                return "separate modules take only softmax routing and SwiGLU"
        elif shape.k % step:
            return f"K must be a multiple of {step}"
        elif self.op == "tiles" and shape.n % 8:
            return "N must be a multiple of 8"
        return None


def rows(
    op: str,
    shapes: Iterable[str | Model | Matrix] = (),
    formats: Sequence[str] = (),
    sizes: Sequence[int] = (),
) -> list[Row]:
    """Every combination that the op takes, with its defaults for whatever is empty.

    An op on matrices takes a model's two. Sizes vary fastest, so that neighbours share weights.
    """
    spec, found = OPS[op], list[Model | Matrix]()
    for given in shapes or spec.shapes:
        shape = (MODELS.get(given) or MATRICES[given]) if isinstance(given, str) else given
        if isinstance(shape, Model):
            found += [shape] if spec.unit == "tokens" else shape.matrices
        elif spec.unit != "tokens":
            found.append(shape)
    return [
        Row(op, shape, format, size)
        for shape in found
        for format in formats or spec.formats
        if format in spec.formats
        for size in sizes or spec.sizes or [TRAINING_ROWS.get(shape.name, 8192)]
    ]


_COMPARED = ("bf16", "fp8", "nvfp4")
_QUANTISED = [
    *rows("layer", ["gpt-oss-plain"], ["mxfp4"]),
    *rows("layer", ["deepseek-v4-flash-tp4"], ["mxfp4"], [1, 64, 8192]),
    *rows("layer", ["kimi-k2-tp8"], ["int4-g32"]),
    *rows("layer", ["qwen3-30b"], ["int4"], [1, 64, 8192]),
    *rows("layer", ["qwen3-30b"], ["int4-a8"], [512, 8192]),
    *rows("layer", ["gpt-oss-plain", "deepseek-v4-flash-tp4"], ["mxfp4-a8"], [512, 8192]),
    *rows("layer", ["qwen3.5-35b"], ["fp8-a16"], [512, 8192]),
    *rows("layer", ["deepseek-v3-tp8"], ["fp8-a16"], [8192]),
]
_SERVING = [
    *rows("block", formats=["fp8", "nvfp4"]),
    *rows("block", ["deepseek-v3-tp8"], ["fp8"]),
    *rows("skew", formats=["bf16", "fp8"]),
    *rows("rank", formats=["fp8"]),
    *rows("masked", formats=["fp8"]),
]
_FP8_AND_LORA_STEPS = [*rows("train-fp8"), *rows("lora", formats=["bf16", "nvfp4"])]
PRESETS = {
    "comparison": [
        *rows("layer", _LAYERS[:4], _COMPARED),
        *rows("layer", ["wide128"], ["bf16"], [1, 32]),
        *_QUANTISED,
        *_SERVING,
        *rows("train", formats=["bf16"]),
        *_FP8_AND_LORA_STEPS,
        *rows("gemm", formats=["bf16", "fp8-row", "fp8"]),
        *rows("gemm", ["wide128-up"], ["bf16"], [8, 256]),
        *rows("router", sizes=[1, 8, 16]),
        *rows("tiles", formats=["64-row"], sizes=[16]),
    ],
    "performance": [
        *rows("router"),
        *rows("hgemm", formats=["fp16"]),
        *rows("layer", formats=_WEIGHTS[:5]),
        *_QUANTISED,
        *rows("selection"),
        *rows("host", formats=["nvfp4"]),
        *_SERVING,
        *rows("train", formats=_COMPARED),
        *_FP8_AND_LORA_STEPS,
        *rows("eager"),
        *rows("tiles"),
        *rows("gemm"),
        *rows("group-gemm", formats=_WEIGHTS[2:5]),
        *rows("quantize", formats=["fp8-row", "fp8"]),
        *rows("sweep", formats=_COMPARED),
        *rows("sweep", ["mixtral"], ["fp8"]),
    ],
    "models": rows("layer", MODELS, ["bf16", "fp8", "nvfp4"], [1, 64, 8192]),
}
