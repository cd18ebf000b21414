"""Trains LoRA on a model's quantised experts with transformers' Trainer. It needs the peft package.

If it is interrupted, the same command resumes from the last checkpoint in the output folder. At the
end it saves the adapter there, and loads it again.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

from grouped_moe_gemm.integrations.transformers import from_pretrained


def parsed() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name or a folder"
    )
    parser.add_argument(
        "--quantize",
        choices=["fp8", "nvfp4", "mxfp4", "int4", "none"],
        default="nvfp4",
        help="none for a checkpoint that is quantised already",
    )
    parser.add_argument("--text", type=Path, required=True, help="a file to learn")
    parser.add_argument("--output", type=Path, required=True, help="a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--save-steps", type=int, default=5, help="steps between checkpoints")
    parser.add_argument("--length", type=int, default=512, help="tokens a step")
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def base_model(args: argparse.Namespace) -> Any:
    quantize = None if args.quantize == "none" else args.quantize
    return from_pretrained(args.model, quantize, device=args.device, use_cache=False)


def train(args: argparse.Namespace, pieces: list[torch.Tensor]) -> Any:
    set_seed(0)
    base = base_model(args)
    experts = [name for name, one in base.named_parameters() if hasattr(one, "quantized")]
    model = get_peft_model(base, LoraConfig(r=8, target_modules=[], target_parameters=experts))
    settings = TrainingArguments(
        args.output,
        max_steps=args.steps,
        save_steps=args.save_steps,
        learning_rate=args.learning_rate,
        per_device_train_batch_size=1,
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": False},
        use_cpu=args.device == "cpu",
        logging_steps=1,
        report_to=[],
    )
    examples = [{"input_ids": piece, "labels": piece} for piece in pieces]
    last = get_last_checkpoint(args.output) if args.output.is_dir() else None
    print(f"starting from {last or args.model}", flush=True)
    Trainer(model, settings, train_dataset=examples).train(resume_from_checkpoint=last)
    return model


@torch.no_grad()
def loss_of(model: Any, piece: torch.Tensor) -> float:
    ids = piece[None].to(model.device)
    return model.eval()(input_ids=ids, labels=ids).loss.item()


def main() -> None:
    args = parsed()
    text = args.text.read_text(encoding="utf-8")
    ids = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt")["input_ids"][0]
    pieces = [piece for piece in ids.split(args.length) if len(piece) > 1]
    if not pieces:
        raise SystemExit("--text and --length must give at least two tokens a step")

    model = train(args, pieces)
    model.save_pretrained(args.output / "adapter")
    trained = loss_of(model, pieces[0])
    del model

    base = base_model(args)
    before = loss_of(base, pieces[0])
    loaded = loss_of(PeftModel.from_pretrained(base, args.output / "adapter"), pieces[0])
    print(f"loss: {before:.4f} before, {trained:.4f} trained, {loaded:.4f} loaded again")


if __name__ == "__main__":
    main()
