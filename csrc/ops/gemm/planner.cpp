// Chooses a GEMM's kernel by the cost models that lie beside the kernels.

#include "kernels/skinny_schedule.h"
#include "ops/gemm/gemm.h"

namespace gmg {
namespace {

bool has_work(const GemmProblem& p) { return p.out_rows() > 0 && p.n > 0; }

GemmEstimate estimate(const GemmKernel& kernel, const GemmProblem& p, const GpuSpec& gpu) {
  return kernel.dtype == p.dtype && kernel.spec == p.w.spec ? kernel.estimate(kernel, p, gpu)
                                                            : GemmEstimate{};
}

// Unless the GEMM is a step of a larger problem, lists the kernels that could run it, with the
// `chosen` one first.
void explain(const GemmProblem& p, std::vector<Candidate> all, std::string_view chosen,
             Plan& plan) {
  if (!plan.problem.empty()) return;
  const char* const splits[] = {"", ", each padded", " that split the rows", " that split K"};
  plan.problem = concat(p.rows, " rows by N = ", p.n, " by K = ", p.k, " in ", p.dtype, ", for ",
                        p.groups, " groups", splits[static_cast<int>(p.split)]);
  for (const GemmKernel& kernel : kernels<GemmKernel>()) {
    const GemmEstimate e =
        has_work(p) && is_candidate(kernel, plan) ? estimate(kernel, p, plan.gpu) : GemmEstimate{};
    if (e.cost == kUnsupported) continue;
    const int stages = e.schedule.stages;
    all.push_back(
        {kernel.name, e.cost,
         concat("tiles of ", kernel.weight_rows, " columns by about ", std::lround(e.width),
                " rows, ", stages ? concat(stages, " stages, ") : "on mma.sync, ",
                std::round(10 * e.waves) / 10, " waves; bound by ", e.bound)});
  }
  std::ranges::stable_sort(
      all, {}, [&](const Candidate& c) { return c.kernel == chosen ? 0 : c.microseconds; });
  plan.candidates = all;
}

// For choices among kernels that sum in different orders, since a view must give the bits of its
// contiguous copy. Rows are `row_bytes` apart.
void forget_layout(Operand& of, int64_t row_bytes) {
  if (of.spec.is_quantized()) return;
  of.data = nullptr, of.k_major = true, of.k_stride = of.spec.bits / 8;
  of.row_stride = row_bytes, of.group_stride = of.rows * row_bytes;
}

// Null unless a kernel that splits k is the best for these shapes.
const GemmKernel* select_split_kernel(GemmProblem p, Plan& plan) {
  for (Operand* of : {&p.x, &p.w}) forget_layout(*of, round_up(of->row_bytes(), 16));
  const GemmKernel* best = cheapest<GemmKernel>(
      plan, [&](const GemmKernel& kernel) { return estimate(kernel, p, plan.gpu).cost; });
  return best && best->producer == Producer::kSplit ? best : nullptr;
}

bool prefers_skinny(SkinnyGemm gemm, Plan& plan) {
  if (is_forced<GemmKernel>(plan) || is_forced<SkinnyKernel>(plan))
    return is_forced<SkinnyKernel>(plan);
  forget_layout(gemm.weights, gemm.weights.row_bytes());
  const double skinny =
      skinny_microseconds(select_skinny_kernel(gemm, gemm.load(), plan), gemm, plan.gpu);
  const GemmProblem p = gemm_of(gemm);
  const GemmKernel* kernel = select_gemm_kernel(p, plan);
  return !kernel || skinny <= estimate(*kernel, p, plan.gpu).cost;
}

}  // namespace

GemmProblem gemm_of(const Operand& x, const Operand& w, DType dtype, Array out,
                    int64_t out_stride) {
  GemmProblem p{.groups = w.groups,
                .rows = x.rows,
                .n = w.rows,
                .k = w.k,
                .dtype = dtype,
                .out = out,
                .out_row_stride = out_stride,
                .out_n_stride = 1,
                .x = x,
                .w = w};
  p.promotes = w.spec.has_block_scales() && (w.scale || x.spec.is_quantized());
  return p;
}

GemmProblem gemm_of(const SkinnyGemm& gemm) {
  const Operand& w = gemm.weights;
  const bool padded = gemm.source == RowSource::kPaddedCounts;
  Operand x = Operand::matrix(gemm.x, gemm.dtype, gemm.rows, w.k, w.k);
  if (padded) x.groups = w.groups, x.group_stride = x.rows * x.row_stride;
  GemmProblem p = gemm_of(x, w, gemm.dtype, gemm.out, gemm.out_stride);
  p.split = !padded ? Split::kRows : gemm.counts.data ? Split::kPadded : Split::kNone;
  p.sizes = gemm.counts, p.epilogue.bias = gemm.bias, p.batch_invariant = gemm.batch_invariant;
  return p;
}

const GemmKernel* select_gemm_kernel(const GemmProblem& p, Plan& plan) {
  const bool one_group = p.split == Split::kNone && p.groups == 1;
  if (const GemmKernel* split = one_group ? select_split_kernel(p, plan) : nullptr) return split;
  return cheapest<GemmKernel>(plan, [&](const GemmKernel& kernel) {
    return kernel.producer == Producer::kSplit ? kUnsupported : estimate(kernel, p, plan.gpu).cost;
  });
}

void plan_gemm(const GemmProblem& p, Plan& plan) {
  const GemmKernel* kernel = has_work(p) ? &found(select_gemm_kernel(p, plan)) : nullptr;
  if (plan.policy.explains) explain(p, {}, kernel ? kernel->name : "", plan);
  if (kernel) kernel->add(*kernel, p, estimate(*kernel, p, plan.gpu).schedule, plan);
}

void plan_skinny_gemm(const SkinnyGemm& gemm, Plan& plan) {
  const RowLoad load = gemm.load();
  const SkinnyKernel& kernel = select_skinny_kernel(gemm, load, plan);
  const int group_rows = std::min(kernel.tokens, gemm.rows);
  // The rows past the last expert's count as one more expert's.
  const int groups = gemm.source == RowSource::kPaddedCounts
                         ? load.experts * ceil_div(gemm.rows, group_rows)
                         : RowLoad{load.rows, load.experts + 1, gemm.rows}.max_groups(group_rows);
  kernel.add(kernel, gemm, schedule_skinny_gemm(kernel, gemm, load, group_rows, groups, plan.gpu),
             plan);
}

void plan_group_gemm(const SkinnyGemm& gemm, Plan& plan) {
  const GemmProblem p = gemm_of(gemm);
  if (!has_work(p)) return plan_gemm(p, plan);
  const bool skinny = prefers_skinny(gemm, plan);
  if (plan.policy.explains) {
    const SkinnyKernel& kernel = select_skinny_kernel(gemm, gemm.load(), plan);
    const Candidate own{kernel.name, skinny_microseconds(kernel, gemm, plan.gpu),
                        concat("tiles of ", kernel.weight_rows, " columns by up to ", kernel.tokens,
                               " rows, on mma.sync; reads the weights once for each")};
    explain(p, {own}, skinny ? own.kernel : found(select_gemm_kernel(p, plan)).name, plan);
  }
  skinny ? plan_skinny_gemm(gemm, plan) : plan_gemm(p, plan);
}

}  // namespace gmg
