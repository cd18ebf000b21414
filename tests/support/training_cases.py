"""Checks of a layer's result and gradients against the float64 loop, on guarded memory."""

import pytest
import torch
from checking import assert_same_bits, dirty_allocator, poisoned, poisoned_bytes
from exact_layer import assert_near, exact_experts, exact_values, local_ids
from layer_cases import Layer

import grouped_moe_gemm as gmg
from grouped_moe_gemm import _C
from grouped_moe_gemm._activations import activation_arguments
from grouped_moe_gemm._runtime.arguments import ADAPTERS, LORA, Block, lora_ranks

LIMIT, FP8_LIMIT, GRADIENT_LIMIT = 0.01, 0.1, 0.025
DIFFERENTIABLE = ("hidden", "w13", "w2", "topk_weights", "w13_bias", "w2_bias")
TRAINABLE = (*DIFFERENTIABLE, *ADAPTERS)

# "16-bit" stands for biases of the layer's type, and `...` for a map of nine ids onto its experts.
# No 16-bit number equals a limit, so it does not matter to which side a limit itself belongs.
OPTIONS = {
    "plain": {},
    "gpt_oss": {"activation": gmg.SwiGLU(1.3, 1.702, 1), "interleaved": True, "bias": "16-bit"},
    "clamped": {"activation": gmg.SwiGLU(0.7)},
    "gelu_mapped": {"activation": "gelu_tanh", "expert_map": ..., "bias": torch.float32},
    "relu2": {"activation": "relu2", "bias": "16-bit"},
    "on_input": {"apply_router_weight_on_input": True, "bias": torch.float32},
}
every_option = pytest.mark.parametrize("option", OPTIONS)


def layer_of(format, h, i, experts, device, dtype=torch.bfloat16, **options):
    """As `Layer.random`, but its activations keep their 16 bits unless the options say more."""
    if options.get("bias") == "16-bit":
        options["bias"] = dtype
    if options.get("expert_map") is ...:
        options["expert_map"] = (torch.arange(9, device=device) * 5 + 2) % (experts + 2) - 1
    options.setdefault("quantize_activations", False)
    return Layer.random(format, h, i, experts, device, dtype, **options)


def with_counts(layer, counts):
    """Inputs of one slot a token, shuffled, that give each expert its count of rows."""
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    hidden, weights, _ = layer.inputs(len(ids), 1)
    return hidden, weights, ids[torch.randperm(len(ids)), None].to(layer.device)


def with_strays(layer, tokens, top_k):
    """Inputs with empty slots, whose weights are NaN, and with repeated ids."""
    hidden, weights, ids = layer.inputs(tokens, top_k)
    ids[1::5, -1] = ids[1::5, 0]
    ids[2::7, 0], ids[3::11] = -1, 2**30
    return hidden, weights.masked_fill((ids < 0) | (ids == 2**30), torch.nan), ids


def named(layer, hidden, weights, ids):
    """`fused_experts`'s arguments."""
    given = {"hidden": hidden, "topk_weights": weights, "topk_ids": ids}
    return given | dict(zip(("w13", "w2"), layer.weights, strict=True)) | layer.options


def with_adapters(layer, given, ranks=(16, 16), scale=0.75, dtype=None):
    """`given` with the raw ops' arguments for adapters whose terms are half of the weights' own."""
    found = {"lora_scale": scale}
    for suffix, weight, rank in zip(("13", "2"), layer.weights, ranks, strict=True):
        experts, n, k = weight.shape
        if rank:
            a, b = torch.randn(experts, rank, k) / max(k, 1) ** 0.5, torch.randn(experts, n, rank)
            found[f"lora_a{suffix}"] = a.to(layer.device, dtype or layer.dtype)
            found[f"lora_b{suffix}"] = (b / rank**0.5 / 2).to(layer.device, dtype or layer.dtype)
    return given | found


def public_call(given):
    """`fused_experts`, where `given` may have those arguments."""
    if "lora_scale" not in given:
        return gmg.fused_experts(**given)
    lora = gmg.LoRA(*(given.get(name) for name in ADAPTERS), given["lora_scale"])
    return gmg.fused_experts(**{n: v for n, v in given.items() if "lora" not in n}, lora=lora)


def in_float64(layer, given):
    floats = {n: given[n].detach().double() for n in TRAINABLE if torch.is_tensor(given.get(n))}
    for name in {"w13", "w2"} - floats.keys():
        floats[name] = exact_values(getattr(layer, name), layer.device)
    return given | floats


def trained(given, names=TRAINABLE):
    """New leaves for those of `names` that are tensors."""
    return {n: given[n].detach().requires_grad_() for n in names if torch.is_tensor(given.get(n))}


def limit_of(layer):
    quantizes = layer.options.get("quantize_activations") is not False
    fp8 = any(isinstance(weight, gmg.Fp8Weight) for weight in layer.weights)
    if layer.options.get("quantize_activations"):
        fp8 |= any(isinstance(w, gmg.Mxfp4Weight | gmg.Int4Weight) for w in layer.weights)
    return FP8_LIMIT if quantizes and fp8 else LIMIT


def _empty_slots(layer, ids):
    return local_ids(ids, layer.w2.given.shape[0], layer.options.get("expert_map")) < 0


def check_result(layer, hidden, weights, ids):
    def call(**buffers):
        return layer.experts(hidden, weights, ids, **buffers)

    out = layer.guarded(call, hidden, ids.shape[-1])
    want, _ = exact_experts(**in_float64(layer, named(layer, hidden, weights, ids)))
    assert_near(out, want, limit_of(layer))
    assert (out[_empty_slots(layer, ids).all(-1)] == 0).all()
    return out


def check_routed_result(layer, hidden, router, routing):
    def call(**buffers):
        return layer.moe(hidden, router, routing, **buffers)

    out = layer.guarded(call, hidden, routing.top_k, len(router))
    assert_same_bits(out, check_result(layer, hidden, *gmg.route(hidden, router, routing)))
    return out


def raw_layer(given):
    """The raw ops' arguments, from `hidden` to `quantize_activations`."""
    w13, w2 = (
        (w, None, None) if torch.is_tensor(w) else w.raw_arguments
        for w in (given["w13"], given["w2"])
    )
    return (
        given["hidden"], *w13, *w2, given["topk_weights"], given["topk_ids"],
        *activation_arguments(given.get("activation", "silu")), given.get("w13_bias"),
        given.get("w2_bias"), given.get("interleaved", False),
        given.get("apply_router_weight_on_input", False), given.get("expert_map"),
        given.get("quantize_activations"),
    )  # fmt: skip


def guarded_step(given, dy, names, fp8=False):
    """The result, preactivation and gradients, from the raw ops on poisoned memory.

    With `fp8` only the backward pass is in FP8.
    """
    lora = [*(given.get(name) for name in ADAPTERS), given.get("lora_scale", 1.0)]
    ranks = lora_ranks(lora)
    hidden, ids, guards = given["hidden"], given["topk_ids"], []
    (experts, rows, h), i, top_k = given["w13"].shape, given["w2"].shape[2], ids.shape[-1]
    sizes = ids.numel() // top_k, top_k, h, i

    def kept(memory, guard):
        guards.append(guard)
        return memory

    def new(like, shape=None):
        if like.dim() == 3 and like.stride(2) > 1:
            return new(like.mT).mT
        return kept(*poisoned(shape or like.shape, like.dtype, like.device))

    def workspace(size):
        return kept(*poisoned_bytes(size, hidden.device))

    out, saved = new(hidden), new(hidden, (ids.numel(), rows))
    scratch = workspace(_C.saving_workspace_bytes(*sizes, experts))
    projections = new(hidden, (ids.numel(), sum(ranks)))
    block = *Block()[: LORA.start], *lora
    gmg.ops._fused_experts_saving_out(
        *raw_layer(given), scratch, out, saved, *block, None, projections
    )
    quantized = not (torch.is_tensor(given["w13"]) and torch.is_tensor(given["w2"]))
    needs = ids.numel(), h, i, rows, experts, sum(ranks), fp8, quantized, False
    scratch = workspace(_C.backward_workspace_bytes(*needs))
    gradients = {name: new(given[name]) for name in names}
    results = [gradients.get(name) for name in TRAINABLE]
    gmg.ops._fused_experts_backward_out(
        dy, saved, *raw_layer(given), scratch, *results, *lora, fp8, projections
    )
    for assert_guards_intact in guards:
        assert_guards_intact()
    return out, saved, gradients


def gradients_of(given, dy, names=TRAINABLE):
    """(result, gradients by name). Backward runs on this thread, where kernels can be forced."""
    leaves = trained(given, names)
    out = public_call(given | leaves)
    with torch.autograd.set_multithreading_enabled(False):
        found = torch.autograd.grad(out, list(leaves.values()), dy)
    return out, dict(zip(leaves, found, strict=True))


def check_gradients(layer, hidden, weights, ids, names=TRAINABLE, ranks=None):
    """`ranks` are those of adapters on w13 and w2."""
    given, dy = named(layer, hidden, weights, ids), layer.hidden(*hidden.shape[:-1])
    given = with_adapters(layer, given, ranks) if ranks else given
    names = list(trained(given, names))
    raw_out, saved, raw = guarded_step(given, dy, names)

    # Where rounding may cross a limit, or FP8 has moved the values, the reference starts from the
    # saved ones. They have their own check.
    limit, exact = limit_of(layer), in_float64(layer, given)
    follows = limit == FP8_LIMIT or getattr(given.get("activation"), "limit", None)
    leaves = trained(exact, names)
    want, products = exact_experts(**exact | leaves, preactivation=saved if follows else None)
    assert_near(saved[: len(products)], products, limit, "preactivation")
    assert_near(raw_out, want, max(limit, GRADIENT_LIMIT if follows else 0))
    wanted = torch.autograd.grad(want, list(leaves.values()), dy.double())
    for name, gradient in zip(names, wanted, strict=True):
        assert_near(raw[name], gradient, GRADIENT_LIMIT, name)

    empty = _empty_slots(layer, ids)
    local = local_ids(ids, layer.w2.given.shape[0], given.get("expert_map"))
    idle = ~torch.isin(torch.arange(layer.w2.given.shape[0], device=ids.device), local)
    for name, gradient in raw.items():
        zero = {"hidden": empty.all(-1), "topk_weights": empty}.get(name, idle)
        assert (gradient[zero] == 0).all(), name

    dirty_allocator(layer.device)
    out, gradients = gradients_of(given, dy, names)
    assert_same_bits(out, raw_out)
    assert_same_bits(out, public_call(given))
    for name in names:
        assert_same_bits(gradients[name], raw[name])
    return gradients
