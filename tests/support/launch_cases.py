"""Random calls of every operation at real sizes, on meta tensors. The package must be imported."""

import math
import random

import torch
import weight_cases
from layer_cases import UNGATED
from routing_cases import MODELS
from weight_cases import DTYPES, E4M3

import grouped_moe_gemm as gmg
from grouped_moe_gemm import compat
from grouped_moe_gemm._runtime.support import has_hopper_kernels
from grouped_moe_gemm._weights.swizzle import swizzled_bytes

# The values of a group; "int4_rows" has one group a row.
INT4_GROUPS = {"int4": 32, "int4_64": 64, "int4_128": 128, "int4_rows": None}
FORMATS = [*[f for f in weight_cases.FORMATS if f != "int4"] * 3, *INT4_GROUPS, "int4_rows"]
ACTIVATIONS = [*["silu"] * 6, "gelu", "gelu_tanh", "situ", "swiglustep", *UNGATED]
VIEWS = {"padded": (0, 16), "ragged": (0, 1), "shifted": (1, 15), "repeated": None}
MAX_BYTES = 128 << 30


class TooLarge(Exception):
    """No GPU would hold the case."""


def k_step(format):
    return INT4_GROUPS[format] or 8 if format in INT4_GROUPS else weight_cases.k_step(format)


def takes_fp8(*formats):
    return any(format.startswith(("fp8", "mxfp4", "int4")) for format in formats)


def require_room(*shape, itemsize=2):
    if math.prod(shape) * itemsize > MAX_BYTES:
        raise TooLarge


def empty(*shape, dtype=torch.float32):
    require_room(*shape, itemsize=dtype.itemsize)
    return torch.empty(shape, dtype=dtype, device="meta")


def view(d, name, *shape, dtype):
    """Now and then with rows that are padded or off alignment, or with one matrix for all."""
    kind, (first, *middle, width) = d.pick(name, *[""] * 20, *VIEWS), shape
    if kind == "repeated":
        return empty(1, *middle, width, dtype=dtype).expand(shape)
    start, spare = VIEWS.get(kind) or (0, 0)
    return empty(first, *middle, start + width + spare, dtype=dtype)[..., start : start + width]


def meta_int4(d, group, experts, n, k):
    """A case's weights mostly share their type of scale and whether they have zero points."""
    if "scale dtype" not in d.choices or d.rarely("another variant"):
        d.pick("scale dtype", *DTYPES * 2, torch.float32), d.pick("zero points", False, False, True)
    shape = experts, n, k // group if group else 1
    data = empty(experts, n, k // 8, dtype=torch.int32)
    zeros = empty(*shape, dtype=torch.int8) if d.choices["zero points"] else None
    return gmg.Int4Weight.from_checkpoint(
        data, empty(*shape, dtype=d.choices["scale dtype"]), zeros
    )


def meta_weight(d, name, format, experts, n, k, dtype):
    if format == "dense":
        return view(d, name, experts, n, k, dtype=dtype)
    if format == "transposed":
        return view(d, name, experts, k, n, dtype=dtype).mT
    if format.startswith("fp8"):
        granularity = format[4:] or "block"
        shape = {"tensor": (), "channel": (n,), "block": (-(-n // 128), -(-k // 128))}[granularity]
        data, scale = empty(experts, n, k, dtype=E4M3), empty(experts, *shape)
        return gmg.Fp8Weight.from_checkpoint(data, scale, granularity=granularity)
    if format in INT4_GROUPS:
        return meta_int4(d, INT4_GROUPS[format], experts, n, k)
    data, scale = (empty(experts, n, k // step, dtype=torch.uint8) for step in (2, k_step(format)))
    if format == "nvfp4":
        return gmg.Nvfp4Weight.from_checkpoint(data, scale, empty(experts))
    return gmg.Mxfp4Weight.from_checkpoint(data, scale)


class Draw:
    """A case's choices, which also describe it."""

    def __init__(self, seed):
        self.random, self.choices = random.Random(seed), {}
        self.typical = self.random.random() < 0.4  # with the widths that models have

    def pick(self, name, *options):
        self.choices[name] = self.random.choice(options)
        return self.choices[name]

    def count(self, name, most):
        """From 1 to `most`, and as often below 10 as between 1,000 and 10,000."""
        return self.pick(name, int(math.exp(self.random.uniform(0, math.log(most + 1)))))

    def width(self, name, step=1):
        if self.typical:
            return self.pick(name, 256 * self.random.randint(1, 32))
        step = max(step, self.random.choice([1, 8, 16, 32, 128, 256]))
        most = self.random.choice([32768] * 7 + [50_000_000])
        return self.pick(name, step * self.count(name, most // step) * self.rarely_zero())

    def rows(self, name):
        most = self.random.choice([16, 1000, 1_000_000] * 2 + [30_000_000])
        return self.pick(name, self.count(name, most) * self.rarely_zero())

    def rarely(self, name):
        return self.pick(name, False, False, False, False, True)

    def rarely_zero(self):
        return self.random.random() > 0.01

    def trained(self, *tensors):
        """Makes the call one that has a backward pass, or not."""
        if self.pick("backward", False, False, True):
            for tensor in filter(torch.is_tensor, tensors):
                tensor.requires_grad_()


def backward(result):
    if result.requires_grad:
        result.backward(torch.empty_like(result))


def layer_sizes(d, h_step, i_step):
    """H, I, E and top_k: any, or a model's with a share of its I."""
    model = MODELS.get(d.pick("model", *MODELS, *[None] * len(MODELS)))
    if model is None:
        experts = d.count("experts", 4096)
        return d.width("h", h_step), d.width("i", i_step), experts, d.count("k", min(experts, 32))
    i = model.intermediate // d.pick("shards", 1, 1, 2, 4, 8)
    if i_step <= 16 and d.pick("odd share", False, True):
        i = i // 32 * 32 + 16
    return model.hidden + -model.hidden % h_step, i + -i % i_step, model.experts, model.top_k


def draw_routing(d, experts, top_k):
    names = "selection_bias", "logit_bias", "scale"
    rule = {name: empty(experts) for name in names if d.pick(name, False, False, True)}
    groups = math.gcd(experts, d.pick("groups", 1, 1, 8, 4096))
    kept = max(-(-top_k * groups // experts), groups // 2)
    return gmg.Routing(top_k, num_groups=groups, top_groups=kept, **rule)


def draw_router(d, experts, h, dtype):
    return empty(experts, h, dtype=torch.float32 if d.rarely("FP32 router") else dtype)


def draw_formats(d, name):
    """For w13 and w2."""
    first = d.pick(name, *FORMATS)
    return first, d.pick(f"{name} of w2", *FORMATS, *[first] * 120)


def draw_weights(d, name, formats, experts, h, i, dtype):
    n = i if d.choices["activation"] in UNGATED else 2 * i
    w13 = meta_weight(d, f"{name}w13", formats[0], experts, n, h, dtype)
    return w13, meta_weight(d, f"{name}w2", formats[1], experts, h, i, dtype)


def draw_experts(d, formats, experts, h, i, dtype):
    """w13, w2, and the options that every layer takes."""
    activation = d.pick("activation", *ACTIVATIONS)
    w13, w2 = draw_weights(d, "", formats, experts, h, i, dtype)
    options = {
        "activation": activation,
        "interleaved": activation not in UNGATED and d.pick("interleaved", False, False, True),
        "quantize_activations": d.pick("quantize", None, None, False, *[takes_fp8(*formats)] * 2),
        "batch_invariant": d.rarely("invariant"),
    }
    if d.pick("biases", False, False, True):
        options |= {"w13_bias": empty(*w13.shape[:2]), "w2_bias": empty(experts, h)}
    return w13, w2, options


def draw_shared(d, formats, h, i, dtype):
    """None, one like the routed experts, or any other."""
    kind = d.pick("shared", None, None, None, "alike", "alike", "other")
    if kind is None:
        return None
    if kind == "other":
        first, second = draw_formats(d, "shared format")
        formats = "dense" if h % k_step(first) else first, second
        i = d.width("shared width", k_step(second))
    gate = d.pick("gate", None, dtype, torch.float32)
    weights = draw_weights(d, "shared ", formats, 1, h, i, dtype)
    return gmg.SharedExpert(*weights, gate and empty(h, dtype=gate))


def draw_lora(d, w13, w2, dtype):
    """Also returns its tensors. Either pair may be absent."""
    dtype, matrices = d.pick("adapters", dtype, torch.float32), []
    for name, (experts, n, k) in (("w13", w13.shape), ("w2", w2.shape)):
        rank = d.pick(f"rank of {name}", 0, 1, 8, 16, 16, 24, 64, 256)
        a, b = empty(experts, rank, k, dtype=dtype), empty(experts, n, rank, dtype=dtype)
        matrices += [a, b] if rank else [None, None]
    return gmg.LoRA(*matrices, 2.0), matrices


def fp8_input(d, *shape, dtype):
    """`hidden`, and the options that go with it."""
    *rows, h = shape
    blocks = d.pick("scales", 1, -(-h // 128), -(-h // 128))
    scale = matrices(d, "hidden_scale", *rows, blocks, dtype=torch.float32)
    return empty(*shape, dtype=E4M3), {"hidden_scale": scale, "out_dtype": dtype}


def layer_call(d):
    if d.rarely("masked"):
        return masked_call(d)
    formats, dtype = draw_formats(d, "format"), d.pick("dtype", *DTYPES)
    h, i, experts, top_k = layer_sizes(d, *map(k_step, formats))
    tokens, local = d.rows("tokens"), -(-experts // d.pick("ranks", 1, 1, 1, 8))
    w13, w2, options = draw_experts(d, formats, local, h, i, dtype)
    shared = draw_shared(d, formats, h, i, dtype)
    own = [shared.w13, shared.w2, shared.gate] if shared else []
    require_room(tokens, top_k + 1, h + max(w.shape[1] for w in (w13, *own[:1])) + 8)
    options |= {
        "apply_router_weight_on_input": d.pick("on input", False, False, True),
        "expert_map": empty(experts, dtype=torch.int32) if local < experts else None,
        "shared": shared,
    }
    hidden, router = empty(tokens, h, dtype=dtype), draw_router(d, experts, h, dtype)
    weights, ids = empty(tokens, top_k), empty(tokens, top_k, dtype=torch.int32)
    if d.pick("FP8 input", *[False] * 7, True):
        hidden, more = fp8_input(d, tokens, h, dtype=dtype)
        return gmg.fused_experts, (hidden, w13, w2, weights, ids), options | more
    if d.pick("lora", *[False] * 7, True):
        require_room(tokens, top_k, 1024)
        lora, matrices = draw_lora(d, w13, w2, dtype)
        options |= {"lora": lora, "quantize_activations": False, "batch_invariant": False}
        own += matrices
    d.trained(hidden, router, w13, w2, options.get("w13_bias"), options.get("w2_bias"), *own)
    if d.pick("routed", False, True):
        routing = draw_routing(d, experts, top_k)
        return gmg.fused_moe, (hidden, router, w13, w2, routing), options
    return gmg.fused_experts, (hidden, w13, w2, weights, ids), options


def masked_call(d):
    formats, dtype = draw_formats(d, "format"), d.pick("dtype", *DTYPES)
    h, i, experts, _ = layer_sizes(d, *map(k_step, formats))
    experts, rows = -(-experts // d.pick("ranks", 1, 8, 32)), d.count("rows", 65536)
    require_room(experts, rows, h + 2 * i + 128)
    w13, w2, options = draw_experts(d, formats, experts, h, i, dtype)
    hidden, more = empty(experts, rows, h, dtype=dtype), {}
    if d.pick("FP8 input", False, True):
        hidden, more = fp8_input(d, experts, rows, h, dtype=dtype)
    return gmg.masked_experts, (hidden, w13, w2, empty(experts, dtype=torch.int32)), options | more


def layer(d):
    function, args, options = layer_call(d)
    backward(function(*args, **options))


def training_step(d):
    """In FP8 where the GPU has the kernels, and otherwise with adapters."""
    formats, dtype = [d.pick("format", "dense", "transposed")] * 2, d.pick("dtype", *DTYPES)
    (h, i, experts, top_k), tokens = layer_sizes(d, 1, 1), d.rows("tokens")
    require_room(tokens * top_k + 128 * experts, h + 2 * i + 128, itemsize=6)
    fp8 = has_hopper_kernels(torch.device("meta"))
    stored = d.pick("weights", dtype, torch.float32) if fp8 else dtype
    w13, w2, options = draw_experts(d, formats, experts, h, i, stored)
    hidden, weights = empty(tokens, h, dtype=dtype), empty(tokens, top_k)
    for tensor in d.random.sample([hidden, w13, w2, weights], d.pick("trained", 0, 1, 2, 4, 4)):
        tensor.requires_grad_()
    ids = empty(tokens, top_k, dtype=torch.int32)
    if fp8:
        options["precision"] = "fp8"
    else:
        require_room(tokens, top_k, 1024)
        lora, matrices = draw_lora(d, w13, w2, dtype)
        options |= {"lora": lora, "batch_invariant": False}
        for matrix in filter(torch.is_tensor, matrices):
            matrix.requires_grad_()
    backward(gmg.fused_experts(hidden, w13, w2, weights, ids, **options))


def decoding_step(d):
    """A few tokens on a model's shard, where the kernels for small calls take over."""
    format, dtype = d.pick("format", *FORMATS, *["nvfp4", "mxfp4"] * 3), d.pick("dtype", *DTYPES)
    model, tokens = MODELS[d.pick("model", *MODELS)], d.pick("tokens", 1, 1, 1, 2, 4)
    h = model.hidden + -model.hidden % k_step(format)
    i = model.intermediate // d.pick("shards", 1, 2, 4, 8)
    sizes = model.experts, h, i + -i % 128
    w13, w2, options = draw_experts(d, (format, format), *sizes, dtype)
    options["batch_invariant"] = d.pick("invariant", False, True)
    gmg.fused_moe(
        empty(tokens, h, dtype=dtype),
        draw_router(d, model.experts, h, dtype),
        w13,
        w2,
        draw_routing(d, model.experts, model.top_k),
        shared=draw_shared(d, (format, format), *sizes[1:], dtype),
        **options,
    )


def router(d):
    (h, _, experts, top_k), dtype = layer_sizes(d, 1, 1), d.pick("dtype", *DTYPES)
    hidden, weight = empty(d.rows("tokens"), h, dtype=dtype), draw_router(d, experts, h, dtype)
    require_room(len(hidden), experts, itemsize=4)
    routing = draw_routing(d, experts, top_k)
    d.trained(hidden, weight, routing.scale, routing.logit_bias)
    out_dtype, invariant = d.pick("out", None, torch.float32), d.rarely("invariant")
    logits = gmg.dsv3_router_gemm(hidden, weight, out_dtype, batch_invariant=invariant)
    backward(gmg.select_experts(logits, routing)[0])


def matrices(d, name, *shape, dtype):
    *stack, rows, columns = shape
    if d.pick(f"{name} by columns", False, True):
        return view(d, name, *stack, columns, rows, dtype=dtype).mT
    return view(d, name, *shape, dtype=dtype)


def grouped_operands(d, dtype):
    """a, b and offs, in one of the four forms."""
    groups, split = d.count("groups", 4096), d.pick("split", "m", "m", "n", "k", None)
    m, n, k = (d.rows(name) if name == split else d.width(name) for name in "mnk")
    require_room(groups, max(m, n, k), itemsize=256)  # which keeps within the limit on G times M
    require_room(*[groups] * (split in ("k", None)), m, n, itemsize=4)
    a = matrices(d, "a", *[groups] * (split in ("n", None)), m, k, dtype=dtype)
    b = matrices(d, "b", *[groups] * (split in ("m", None)), k, n, dtype=dtype)
    return a, b, empty(groups, dtype=torch.int32) if split else None


def grouped_mm(d):
    a, b, offs = grouped_operands(d, d.pick("dtype", *DTYPES * 3, torch.float32))
    d.trained(a, b)
    result = gmg.grouped_mm(a, b, offs, out_dtype=d.pick("out", None, None, torch.float32))
    backward(result)
    if d.rarely("accumulate"):
        gmg.grouped_mm(a.detach(), b.detach(), offs, out=result.detach(), accumulate=True)


def hgemm(d):
    m, n, k, dtype = d.rows("m"), d.width("n"), d.width("k"), d.pick("dtype", *DTYPES)
    require_room(m, n)
    compat.hgemm(view(d, "a", m, k, dtype=dtype), matrices(d, "b", k, n, dtype=dtype))


def scaled_grouped_mm(d):
    a, b, offs = grouped_operands(d, E4M3)
    (*a_stack, m, k), (*b_stack, _, n) = a.shape, b.shape
    repeats, fast = 1 if a_stack or b_stack else len(offs), d.pick("fast", False, True)
    scales = empty(*a_stack, repeats * m), empty(*b_stack, repeats * n)
    if b_stack and not a_stack and not fast and d.pick("blocks", False, True, True):
        scales = empty(m, -(-k // 128)), empty(*b_stack, -(-k // 128), -(-n // 128))
    out_dtype = d.pick("out", *DTYPES, torch.float32)
    gmg.scaled_grouped_mm(a, b, *scales, offs, out_dtype=out_dtype, use_fast_accum=fast)


def moe_group_gemm(d):
    format, dtype = d.pick("format", *FORMATS, *INT4_GROUPS), d.pick("dtype", *DTYPES)
    experts, n, k = d.count("experts", 4096), d.width("n"), d.width("k", k_step(format))
    rows = (experts, d.count("rows", 4096)) if d.pick("padded", False, True) else (d.rows("rows"),)
    require_room(*rows, n)
    gmg.moe_group_gemm(
        view(d, "input", *rows, k, dtype=dtype),
        meta_weight(d, "weight", format, experts, n, k, dtype),
        empty(experts, dtype=torch.int32),
        quantize_activations=d.pick("quantize", None, False, takes_fp8(format)),
    )


def tile_gemm(d):
    most = d.random.choice([16, 100_000])  # only a few tiles split K
    tiles, tile_rows = d.count("tiles", most), d.pick("tile_rows", 16, 64)
    experts, n, k = d.count("experts", 4096), d.width("n", 8), d.width("k", 64)
    require_room(tiles, tile_rows, n)
    shapes = [
        (tiles * tile_rows, k // 2),
        (experts, n, k // 2),
        (swizzled_bytes(tiles * tile_rows, k),),
        (experts, swizzled_bytes(n, k)),
    ]
    operands = [empty(*shape, dtype=torch.uint8) for shape in shapes]
    ids = empty(tiles, dtype=torch.int32)
    gmg.grouped_nvfp4_gemm_bf16(*operands, empty(experts), ids, tile_rows=tile_rows)


def quantizers(d):
    rows, dtype = d.rows("rows"), d.pick("dtype", *DTYPES, torch.float32)
    gmg.quantize_fp8(empty(rows, d.width("k"), dtype=dtype), d.pick("block", None, 128, 32, 100))
    stack = [d.count("stack", 100_000)] * d.pick("stacked", False, True)
    gmg.quantize_nvfp4(empty(*stack, rows, d.width("k of nvfp4", 16), dtype=dtype))


CASES = [*[layer] * 7, decoding_step, training_step, *[moe_group_gemm] * 2]
CASES += [router, grouped_mm, grouped_mm, hgemm, scaled_grouped_mm, tile_gemm, quantizers]
