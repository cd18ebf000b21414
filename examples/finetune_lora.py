"""Fine-tunes a transformers MoE model on a text with LoRA. It needs the peft package.

Attention gets adapters, and so do the experts, whether they are in 16 bits or quantised.
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from grouped_moe_gemm.integrations.transformers import from_pretrained

SAMPLE = (
    "The lighthouse on Verrin Rock is kept by a heron named Odile. "
    "She lights the lamp at dusk, counts the ships, and writes their names in green ink."
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name or a folder"
    )
    parser.add_argument(
        "--quantize", choices=["fp8", "nvfp4", "mxfp4", "int4"], help="a 16-bit model's experts"
    )
    parser.add_argument("--text", type=Path, help="a file to learn, instead of two sentences")
    parser.add_argument("--output", help="a folder to save the adapter in")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=512, help="tokens a step")
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    text = args.text.read_text(encoding="utf-8") if args.text else SAMPLE
    ids = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt")["input_ids"]
    pieces = [piece for piece in ids.split(args.length, dim=1) if piece.shape[1] > 1]
    if not pieces:
        parser.error("--text and --length must give at least two tokens a step")

    torch.manual_seed(0)
    base = from_pretrained(
        args.model, quantize=args.quantize, dtype=torch.bfloat16, device=args.device
    )
    stacked = [n for n, p in base.named_parameters() if p.dim() == 3 and n.endswith("_proj")]
    config = LoraConfig(r=8, target_modules=["q_proj", "v_proj"], target_parameters=stacked)
    model = get_peft_model(base, config).train()
    model.print_trainable_parameters()

    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=args.learning_rate)
    for step in range(args.steps):
        piece = pieces[step % len(pieces)].to(args.device)
        loss = model(input_ids=piece, labels=piece, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.4f}", flush=True)
    if args.output:
        model.save_pretrained(args.output)


if __name__ == "__main__":
    main()
