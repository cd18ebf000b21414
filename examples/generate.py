"""Generates text with a transformers MoE model whose experts run on grouped_moe_gemm."""

import argparse

import torch
from transformers import AutoTokenizer

from grouped_moe_gemm.integrations.transformers import from_pretrained


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument(
        "--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name or a folder"
    )
    parser.add_argument(
        "--quantize", choices=["fp8", "nvfp4", "mxfp4", "int4"], help="a 16-bit model's experts"
    )
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    model = from_pretrained(
        args.model, quantize=args.quantize, dtype=torch.bfloat16, device=args.device
    )
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": args.prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(args.prompt, return_tensors="pt")

    inputs = inputs.to(args.device)
    output = model.generate(**inputs, max_new_tokens=args.max_new_tokens, do_sample=False)
    print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    main()
