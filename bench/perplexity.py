"""A real model's perplexity on a fixed text: with transformers' eager experts, and with ours.

It downloads the model, and prints a Markdown table and each variant's answer to one question.
"""

import argparse
from typing import Any

import torch
from _checkout import add_backend_options, load_backend
from torch import Tensor

# A language model wrote this for the benchmark, so no model under test has learnt it by heart.
TEXT = """\
The town stands where the river leaves the hills and slows down enough to drop its sand. For most \
of its history that sand was a nuisance. It filled the harbour, moved the channel from one year to \
the next, and forced the merchants to unload their ships a mile from the warehouses. The council \
paid men to dig it out every summer, and every winter the floods brought it back.

The first person to see any value in it was a glassmaker who had come to visit her brother. She \
noticed that the sand was unusually pale, took a bag of it home, and found that it melted into a \
clear glass with hardly any green in it. Within ten years there were four furnaces on the east \
bank. They made bottles at first, then window panes, and finally lenses, which were small enough \
to send by post and valuable enough to be worth the trouble.

Making a lens is slow work. The glass must cool for several days, because a piece that cools \
quickly is left with stresses that bend the light. It is then cut into discs and ground against an \
iron tool, using finer and finer powder, until the surface has the right curve. The last step is \
polishing, which removes so little material that the worker cannot see any change and has to test \
the lens again and again. An apprentice was expected to spoil most of what he touched during his \
first year, and his wages were set accordingly.

The trade changed the town in ways that nobody had planned. The furnaces needed fuel, so the woods \
on the nearest hills were cut down, and without the trees the rain washed more soil into the \
river. The sand grew darker. The owners had to wash it, which cost money, and then to buy better \
sand from abroad, which cost more. By the time the railway arrived with cheap coal, the original \
reason for making glass there had disappeared. The industry stayed anyway, because the town now \
had something harder to move than sand: several hundred people who knew how to do the job, and a \
school that taught their children geometry.

Economists like this kind of story, since it shows how an accident can decide where an industry \
settles. A new firm goes where it can hire skilled workers, and skilled workers go where there are \
several firms to choose from. Each decision makes the next one more likely. The same reasoning \
explains why such places can decline so suddenly. When one large employer closes, the suppliers \
lose a customer, the young people leave, and the remaining firms find that the advantages which \
kept them there have gone.

Today only one workshop is left. It employs thirty people and makes mirrors for telescopes, each \
of which takes about eight months to finish. Computers control the grinding, and a laser measures \
the surface to within a small fraction of the wavelength of light. The final corrections, however, \
are still made by hand, early in the morning, before the traffic on the bridge begins to shake the \
floor. The hills have been planted with oak and pine, the river runs clear again for most of the \
year, and the council still pays someone to dig the sand out of the harbour every summer.
"""
QUESTION = "Why is the sky blue? Answer in one sentence."
VARIANTS = {  # quantize, and quantize_activations
    "Ours, BF16": (None, False),
    "Ours, FP8": ("fp8", False),
    "Ours, NVFP4": ("nvfp4", False),
    "Ours, MXFP4": ("mxfp4", False),
    "Ours, MXFP4 by FP8": ("mxfp4", True),
    "Ours, INT4": ("int4", False),
    "Ours, INT4 by FP8": ("int4", True),
}


def log_probabilities(model: Any, ids: Tensor) -> Tensor:
    """[tokens - 1, vocabulary]: each row predicts the next token."""
    return model(ids[None], use_cache=False).logits[0, :-1].float().log_softmax(-1)


def answer(model: Any, tokenizer: Any, tokens: int) -> str:
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}],
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
    ).to(model.device)
    ids = model.generate(**prompt, max_new_tokens=tokens, do_sample=False)
    return tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_backend_options(parser, default="installed")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--answer-tokens", type=int, default=40, help="0 skips the question")
    args = parser.parse_args()
    load_backend(parser, args)

    from transformers import AutoModelForCausalLM, AutoTokenizer

    from grouped_moe_gemm.integrations.transformers import from_pretrained

    def load(variant: str) -> Any:
        if variant in VARIANTS:
            quantize, quantize_activations = VARIANTS[variant]
            return from_pretrained(
                args.model,
                quantize,
                dtype=torch.bfloat16,
                device=args.device,
                quantize_activations=quantize_activations,
                progress=False,
            )
        model: Any = AutoModelForCausalLM.from_pretrained(
            args.model, dtype=torch.bfloat16, experts_implementation="eager", use_kernels=False
        )
        return model.to(args.device)

    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(TEXT, return_tensors="pt")["input_ids"][0].to(args.device)
    print(f"{args.model} on {args.device}, {len(ids)} tokens\n")
    print("| Experts | Perplexity | KL divergence from eager | Same top token |\n|---|--:|--:|--:|")
    eager, answers = None, []
    for variant in ("Eager, BF16", *VARIANTS):
        model = load(variant)
        found = log_probabilities(model, ids)
        eager = found if eager is None else eager
        perplexity = (-found.gather(1, ids[1:, None]).mean()).exp()
        divergence = (eager.exp() * (eager - found)).sum(-1).mean()
        same = (found.argmax(-1) == eager.argmax(-1)).float().mean()
        print(f"| {variant} | {perplexity:.2f} | {divergence:.4f} | {same:.1%} |", flush=True)
        if args.answer_tokens:
            answers.append(f"{variant}: {answer(model, tokenizer, args.answer_tokens)}")
        del model
    if answers:
        print("", QUESTION, *answers, sep="\n")


if __name__ == "__main__":
    main()
