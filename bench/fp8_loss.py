"""Trains a small MoE language model in BF16 and with precision="fp8", and compares the losses.

Both runs have the same first weights and the same batches. The text is the source of Python's
standard library, as bytes. It writes fp8_loss.json and fp8_loss.png. The exit status is 1 if FP8
ends more than 1% from BF16, on the last batches or on held-out text.
"""

import argparse
import json
import statistics
import sys
import sysconfig
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from _checkout import add_backend_options, load_backend
from torch import Tensor, nn

LIMIT = 0.01
PRECISIONS = {"bf16": None, "fp8": "fp8"}
VOCABULARY, HEAD_SIZE, TOP_K = 256, 64, 2
LEARNING_RATE, BALANCE_WEIGHT = 2e-3, 0.01
HELD_OUT_BATCHES = 8


class Sizes(NamedTuple):
    layers: int
    hidden: int
    intermediate: int
    experts: int
    batch: int
    length: int


FULL, TINY = Sizes(4, 256, 256, 8, 32, 256), Sizes(1, 128, 128, 4, 2, 32)


class Block(nn.Module):
    def __init__(self, gmg: Any, sizes: Sizes, precision: str | None) -> None:
        super().__init__()
        hidden = sizes.hidden
        self.attention_norm, self.moe_norm = nn.RMSNorm(hidden), nn.RMSNorm(hidden)
        self.qkv = nn.Linear(hidden, 3 * hidden, bias=False)
        self.mix = nn.Linear(hidden, hidden, bias=False)
        self.moe = gmg.MoE(
            hidden, sizes.intermediate, sizes.experts, gmg.Routing(TOP_K), precision=precision
        )

    def forward(self, x: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """The result, and a penalty on the uneven use of experts."""
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_SIZE))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, bias)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        out, logits = self.moe(self.moe_norm(x), return_router_logits=True)
        shares = logits.softmax(-1).mean((0, 1))
        return x + out, len(shares) * shares.square().sum()


class Model(nn.Module):
    """A decoder whose attention fades with distance, which stands in for positions."""

    bias: Tensor

    def __init__(self, gmg: Any, sizes: Sizes, precision: str | None) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, sizes.hidden)
        self.blocks = nn.ModuleList(Block(gmg, sizes, precision) for _ in range(sizes.layers))
        self.norm, self.head = nn.RMSNorm(sizes.hidden), nn.Linear(sizes.hidden, VOCABULARY)
        places = torch.arange(sizes.length)
        distance = places[:, None] - places
        slopes = 0.25 ** torch.arange(sizes.hidden // HEAD_SIZE)
        bias = (-slopes[:, None, None] * distance).masked_fill(distance < 0, -torch.inf)
        self.register_buffer("bias", bias[None].bfloat16())

    def forward(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """The loss in nats a byte, and the mean of the blocks' penalties."""
        with torch.autocast(batch.device.type, torch.bfloat16):
            x, penalties = self.embedding(batch[:, :-1]), []
            for block in self.blocks:
                x, penalty = block(x, self.bias)
                penalties.append(penalty)
            logits = self.head(self.norm(x))
        loss = F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())
        return loss, torch.stack(penalties).mean()


def batches_of(text: bytes, sizes: Sizes, steps: int) -> tuple[Tensor, Tensor]:
    """For training and held out, each [batches, batch, length + 1]. The two share no byte."""
    width, held = sizes.length + 1, HELD_OUT_BATCHES * sizes.batch
    count = len(text) // width
    if count < 2 * held:
        raise SystemExit(f"the text must have at least {2 * held * width} bytes; got {len(text)}")
    rows = torch.frombuffer(bytearray(text), dtype=torch.uint8)[: count * width].view(count, width)
    rows = rows[torch.randperm(count, generator=torch.Generator().manual_seed(0))].long()
    training = rows[held:][torch.arange(steps * sizes.batch) % (count - held)]
    return training.view(steps, sizes.batch, width), rows[:held].view(-1, sizes.batch, width)


def train(model: Model, batches: Tensor, held_out: Tensor) -> dict[str, Any]:
    parameters, steps, start = list(model.parameters()), len(batches), time.perf_counter()
    optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.95), fused=True)
    losses = []
    for step, batch in enumerate(batches):
        warm_up, decay = 10 * (step + 1) / steps, (steps - step) / (0.9 * steps)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(warm_up, decay, 1)
        loss, penalty = model(batch)
        (loss + BALANCE_WEIGHT * penalty).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    with torch.no_grad():
        unseen = torch.stack([model(batch)[0] for batch in held_out]).mean().item()
    curve = torch.stack(losses).tolist()
    return {
        "last_tenth": statistics.fmean(curve[-max(1, steps // 10) :]),
        "held_out": unseen,
        "seconds": time.perf_counter() - start,
        "curve": curve,
    }


def measure(gmg: Any, args: argparse.Namespace) -> dict[str, Any]:
    sizes = TINY if args.tiny else FULL
    files = [args.text] if args.text else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = b"".join(file.read_bytes() for file in files)
    batches, held_out = (one.to(args.device) for one in batches_of(text, sizes, args.steps))
    runs = {}
    for name, precision in PRECISIONS.items():
        torch.manual_seed(args.seed)
        runs[name] = train(Model(gmg, sizes, precision).to(args.device), batches, held_out)
    return {
        "device": torch.cuda.get_device_name() if args.device == "cuda" else "CPU",
        "torch": torch.__version__,
        "python": sys.version.split()[0],
        "seed": args.seed,
        "sizes": sizes._asdict(),
        "runs": runs,
    }


def plot(results: dict[str, Any], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    bf16, fp8 = (results["runs"][name]["curve"] for name in PRECISIONS)
    steps = range(1, len(bf16) + 1)
    top.plot(steps, bf16, label="BF16", linewidth=1.5)
    top.plot(steps, fp8, label="FP8", linewidth=1, linestyle="--")
    top.set(ylabel="Training loss, nats a byte", title=results["device"])
    top.legend()
    bottom.axhline(0, color="grey", linewidth=0.5)
    bottom.plot(steps, [100 * (b / a - 1) for a, b in zip(bf16, fp8, strict=True)], color="C1")
    bottom.set(xlabel="Step", ylabel="FP8 over BF16, %")
    figure.savefig(file, dpi=120)


def report(runs: dict[str, Any]) -> bool:
    """Prints the final losses, and says whether they pass."""
    bf16, fp8 = runs["bf16"], runs["fp8"]
    print("| Loss | BF16 | FP8 | Difference |\n|---|--:|--:|--:|")
    passed = True
    for key, label in (("last_tenth", "Last tenth of the steps"), ("held_out", "Held-out text")):
        change = fp8[key] / bf16[key] - 1
        near = abs(change) <= LIMIT
        verdict = "" if near else " TOO FAR"
        print(f"| {label} | {bf16[key]:.4f} | {fp8[key]:.4f} | {change:+.2%}{verdict} |")
        passed &= near
    if bf16["curve"] == fp8["curve"]:
        print("\nThe curves are identical, so FP8 was not used.")
        return False
    return passed


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_backend_options(parser, default="source")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0, help="of the first weights")
    parser.add_argument("--text", type=Path, help="a file to learn instead")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="a folder")
    parser.add_argument("--from", dest="saved", type=Path, help="an earlier JSON file, to plot")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="a toy's sizes, for a dry run")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    for file in (args.text, args.saved):
        if file and not file.is_file():
            parser.error(f"there is no file {file}")
    if args.saved:
        results = json.loads(args.saved.read_text())
    elif args.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU; for a dry run, pass --device cpu --tiny")
    else:
        results = measure(load_backend(parser, args), args)

    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "fp8_loss.json").write_text(json.dumps(results, indent=1))
    passed = report(results["runs"])
    if find_spec("matplotlib"):
        plot(results, args.out / "fp8_loss.png")
    else:
        print("\nThe plot needs matplotlib. Install it, and pass the JSON file to --from.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
