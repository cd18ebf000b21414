"""Grouped GEMM problems in every form and layout, with a float64 loop over the groups."""

from dataclasses import dataclass, field
from itertools import accumulate

import pytest
import torch
from checking import poisoned
from weight_cases import E4M3

import grouped_moe_gemm as gmg

# Named for what the offsets split.
FORMS = ["m", "n", "k", "batch"]
BIASED_FORMS = ["m", "batch"]
# Whether a and b are stored by rows or by columns. In "rc", K is contiguous in both.
ORDERS = ["rc", "rr", "cr", "cc"]

every_form = pytest.mark.parametrize("form", FORMS)
every_order = pytest.mark.parametrize("orders", ORDERS)
both_functions = pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3], ids=["plain", "scaled"])


def laid_out(values, order, lines):
    """`values` amid NaN. Lines are "aligned" to 16 bytes, "packed", or "odd" in start and step."""
    if order == "c":
        return laid_out(values.mT, "r", lines).mT
    size, (*outer, inner) = values.element_size(), values.shape
    aligned = (inner * size // 16 + 1) * 16 // size
    step, first = {"aligned": (aligned, 0), "packed": (inner, 0), "odd": (aligned + 1, 1)}[lines]
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}[size]
    whole = values.new_full((first + torch.Size(outer).numel() * step,), -1, dtype=bits)
    view = whole[first:].view(*outer, step)[..., :inner]
    return view.copy_(values.view(bits)).view(values.dtype)


def spans(ends, size):
    ends = [min(end, size) for end in accumulate(ends, max, initial=0)]
    return list(map(slice, ends, ends[1:]))


def parts(form, group, span):
    """The indices of a group in a, b and the result."""
    return {
        "m": (span, group, span),
        "n": (group, (..., span), (..., span)),
        "k": ((..., span), span, group),
        "batch": (group, group, group),
    }[form]


@dataclass
class Case:
    form: str
    a: torch.Tensor
    b: torch.Tensor
    offs: torch.Tensor | None
    spans: list
    shape: tuple
    scales: tuple = ()
    options: dict = field(default_factory=dict)

    @classmethod
    def random(
        cls, form, ends, m, n, k, device, dtype=torch.bfloat16, *, orders="rc", lines="packed",
        bias=None, blocks=False, offs_dtype=torch.int32, spoiled=None, nan_outside=True, **options,
    ):  # fmt: skip
        """NaN fills the group `spoiled`, and all that belongs to no group or to an empty one."""
        groups, size = len(ends), {"m": m, "n": n, "k": k, "batch": 0}[form]
        a = torch.randn((groups, m, k) if form in ("n", "batch") else (m, k), device=device)
        b = torch.randn((groups, k, n) if form in ("m", "batch") else (k, n), device=device)
        found = spans(ends, size)
        unused = [(g, s) for g, s in enumerate(found) if s.start == s.stop and form != "batch"]
        unused += [(slice(0), slice(found[-1].stop if found else 0, size))]
        unused = (unused if nan_outside else []) + (
            [] if spoiled is None else [(spoiled, found[spoiled])]
        )
        for group, span in unused:
            in_a, in_b, _ = parts(form, group, span)
            a[in_a], b[in_b] = torch.nan, torch.nan
        a, b = (laid_out(x.to(dtype), o, lines) for x, o in zip((a, b), orders, strict=True))
        offs = None if form == "batch" else torch.tensor(ends, dtype=offs_dtype).to(device)
        shapes = ()
        if blocks:
            shapes = (m, -(-k // 128)), (groups, -(-k // 128), -(-n // 128))
        elif dtype == E4M3 and form == "k":
            shapes = (groups * m,), (groups * n,)
        elif dtype == E4M3:
            shapes = a.shape[:-1], (*b.shape[:-2], n)
        scales = tuple(torch.rand(shape, device=device) + 0.5 for shape in shapes)
        if bias is not None and form in BIASED_FORMS:
            options["bias"] = (4 * torch.randn(groups, n, device=device)).to(bias)
        shape = (m, n) if form in ("m", "n") else (groups, m, n)
        return cls(form, a, b, offs, found, shape, scales, options)

    @classmethod
    def of_groups(cls, form, sizes, m, n, k, *args, spare=3, **options):
        """The split dimension is the sum of `sizes` and `spare`, whatever is given for it."""
        shape = {"m": m, "n": n, "k": k} | ({} if form == "batch" else {form: sum(sizes) + spare})
        return cls.random(form, list(accumulate(sizes)), *shape.values(), *args, **options)

    @classmethod
    def small(cls, form, device, dtype=torch.bfloat16, sizes=(19, 0, 30), **options):
        options = {"nan_outside": False, "spare": 15} | options
        return cls.of_groups(form, sizes, 48, 80, 144, device, dtype, **options)

    @property
    def function(self):
        return gmg.scaled_grouped_mm if self.scales else gmg.grouped_mm

    @property
    def args(self):
        return self.a, self.b, *self.scales, self.offs

    @property
    def out_dtype(self):
        return self.options.get("out_dtype") or (torch.bfloat16 if self.scales else self.a.dtype)

    def raw_arguments(self, out):
        fast = (self.options.get("use_fast_accum", False),) if self.scales else ()
        return *self.args, self.options.get("bias"), *fast, out

    def run(self, **more):
        return self.function(*self.args, **self.options | more)

    def explain(self, **more):
        return gmg.explain(self.function, *self.args, **self.options | more)

    def _scaled(self, x, w, group, in_a, in_b):
        scale_a, scale_b = self.scales
        if scale_b.dim() == 3:
            k, n = (torch.arange(size, device=x.device) // 128 for size in w.shape)
            return x * scale_a[in_a][:, k], w * scale_b[group][k][:, n]
        if self.form == "k":
            rows, columns = (s.view(len(self.spans), -1)[group] for s in self.scales)
            return x * rows[:, None], w * columns
        return x * scale_a[in_a][:, None], w * scale_b[in_b]

    def exact(self):
        """The float64 result, and the sum of each element's terms' magnitudes. Autograd follows."""
        a, b, bias = self.a.double(), self.b.double(), self.options.get("bias")
        result, magnitude = a.new_zeros(self.shape), a.new_zeros(self.shape)
        for group, span in enumerate(self.spans if result.numel() else ()):
            if span.start == span.stop and self.form != "batch":
                continue
            in_a, in_b, in_out = parts(self.form, group, span)
            x, w = a[in_a], b[in_b]
            if self.scales:
                x, w = self._scaled(x, w, group, in_a, in_b)
            added = 0 if bias is None else bias[group].double()
            result[in_out] = x @ w + added
            with torch.no_grad():
                magnitude[in_out] = x.abs() @ w.abs() + abs(added)
        return result, magnitude

    def assert_right(self, got):
        """Each element is within one rounding and its accumulator's error; zeros are exact."""
        assert (got.shape, got.dtype) == (self.shape, self.out_dtype)
        (want, magnitude), limits = self.exact(), torch.finfo(got.dtype)
        summing = 2e-3 if self.scales and got.is_cuda else 1e-5
        allowed = limits.eps / 2 * (want.abs() + limits.tiny) + summing * magnitude
        right = ((got.double() - want).abs() <= allowed) | (got.isnan() & want.isnan())
        assert right.all(), (
            f"{self}: {int((~right).sum())} wrong, first at {(~right).nonzero()[:4].tolist()}: "
            f"{got[~right][:4].tolist()} for {want[~right][:4].tolist()}"
        )

    def check(self):
        out, assert_guards_intact = poisoned(self.shape, self.out_dtype, self.a.device)
        self.assert_right(self.run(out=out))
        assert_guards_intact()

    def __repr__(self):
        a, b = (f"{list(x.shape)} by {list(x.stride())}" for x in (self.a, self.b))
        options = {name: getattr(value, "dtype", value) for name, value in self.options.items()}
        ends = [span.stop for span in self.spans]
        return f"{self.form}, {self.a.dtype}, a {a}, b {b}, ends {ends[:50]}, {options}"
