"""INT4 checkpoints: each function gives a quantization_config and the encoder of its weights."""

import math

import torch

FP8_ROWS = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True, "symmetric": True}


def words(codes, order=range(8)):
    """Packs the last axis. `order` says which of its eight codes a word holds, from bit 0 on."""
    places = codes.long().unflatten(-1, (-1, 8))[..., list(order)]
    return (places << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


def awq_words(codes):
    return words(codes, (0, 2, 4, 6, 1, 3, 5, 7))


def _drawn(weight, group, symmetric):
    """Codes [N, K], scales and the codes of zero [N, groups], and values that BF16 holds."""
    n, k = weight.shape
    group = k if group in (None, -1) else group
    codes, step = torch.randint(16, (n, k)), 2.0 ** round(math.log2(weight.float().std() / 50))
    scale = torch.randint(5, 16, (n, k // group)) * step
    zeros = torch.full(scale.shape, 8) if symmetric else torch.randint(16, scale.shape)
    values = (codes - zeros.repeat_interleave(group, 1)) * scale.repeat_interleave(group, 1)
    return codes, scale.to(weight.dtype), zeros, values


def compressed(group=32, symmetric=True, activations=None, **more):
    def encode(name, weight):
        codes, scale, zeros, values = _drawn(weight, group, symmetric)
        held = {"packed": words(codes), "scale": scale, "shape": torch.tensor(weight.shape)}
        held |= {} if symmetric else {"zero_point": words(zeros.T).T.contiguous()}
        return {f"{name}_{key}": tensor for key, tensor in held.items()}, values

    weights = {"type": "int", "num_bits": 4, "symmetric": symmetric, "dynamic": False} | more
    weights |= {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return config | {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}, encode


def _named(name, held):
    return {name.removesuffix("weight") + key: tensor.contiguous() for key, tensor in held.items()}


def gptq(group=128, symmetric=True, format="gptq", **more):
    def encode(name, weight):
        codes, scale, zeros, values = _drawn(weight, group, symmetric)
        # In `words`, a -1 borrows from the next zero point, as it does in GPTQModel's files.
        stored, k = zeros.T - int(format == "gptq"), weight.shape[1]
        held = {"qweight": words(codes).T, "scales": scale.T, "qzeros": words(stored)}
        held["g_idx"] = (torch.arange(k) * scale.shape[1] // k).int()
        return _named(name, held), values

    config = {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": symmetric}
    config["modules_in_block_to_quantize"] = ["mlp.experts", "shared_expert"]  # for vLLM
    config["dynamic"] = {"-:.*self_attn.*": {}}  # for SGLang
    return config | {"desc_act": False, "checkpoint_format": format} | more, encode


def awq(group=64):
    def encode(name, weight):
        codes, scale, zeros, values = _drawn(weight, group, False)
        held = {"qweight": awq_words(codes.T), "scales": scale.T, "qzeros": awq_words(zeros.T)}
        return _named(name, held), values

    config = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True}
    return config | {"version": "gemm"}, encode
