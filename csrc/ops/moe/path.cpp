// Which path a layer takes, and whether its GEMMs multiply FP8 activations.

#include "kernels/single_kernel.h"
#include "ops/moe/moe.h"

namespace gmg {
namespace {

bool has_kernel(const SkinnyGemm& gemm, DType operand, Plan& plan, int rank = 0) {
  GemmProblem p = fused_gemm(gemm, {}, 1, operand);
  p.epilogue.low_rank.rank = rank;
  return select_gemm_kernel(p, plan);
}

// With FP8 weights, each 128 weight rows of a tile must lie in one block of scales. Those of 4 bits
// take it only on request, and with one scale for each row, which an FP8 input need not have.
bool takes_quantized_x(const LayerProblem& p, const SkinnyGemm& gemm, Plan& plan) {
  const Operand& w = gemm.weights;
  if (p.up.weights.spec.bits != p.down.weights.spec.bits) return false;
  if (w.spec.converts_to_fp8()) {
    // Measured: with fewer rows, 16 bits are faster.
    const bool gains = p.rows_of_expert() >= 64;
    return p.quantizes == true && !p.x.spec.is_quantized() &&
           (gains || p.batch_invariant || !plan.policy.forced.empty()) &&
           has_kernel(gemm, DType::kE4M3, plan);
  }
  const int part = w.rows >> gemm.activation.halves();
  const bool whole_blocks = w.scale_rows == part || (part | w.scale_rows) % kFp8Block == 0;
  return w.spec.takes_quantized_x() && !gemm.activation.interleaved && (!w.scale || whole_blocks) &&
         has_kernel(gemm, w.spec.element, plan);
}

// For None, where the tensor cores can take FP8 activations.
bool prefers_quantized_x(const LayerProblem& p) {
  if (p.x.spec.is_quantized()) return true;
  // Without a split of K, an expert of few tiles keeps too few SMs busy on one token, and only
  // 16-bit activations have a kernel with smaller tiles.
  if (p.batch_invariant) return p.up.weights.rows > 2048;
  // Measured: with fewer rows, the faster GEMMs do not make up for quantising x.
  return !p.masked && p.rows_of_expert() >= 24;
}

// Measured: with 4-bit weights and a short k, the GEMM gains less than quantising its rows costs.
bool gains_by_fp8_h(const LayerProblem& p, const Plan& plan) {
  const Operand& w = p.down.weights;
  return !w.spec.converts_to_fp8() || w.k >= 2048 || is_forced<GemmKernel>(plan);
}

}  // namespace

void choose_path(LayerProblem& p, Plan& plan, bool prefers_prefill) {
  const bool forces_decode =
      plan.forces(kDecode) || is_forced<SkinnyKernel>(plan) || is_forced<SingleKernel>(plan);
  const bool wanted = plan.forces(kPrefill) || plan.forces(kStriped) || plan.forces(kSplitK) ||
                      is_forced<GemmKernel>(plan) || prefers_prefill || p.masked ||
                      p.batch_invariant || outgrows_skinny_gemms(p, plan.gpu);
  p.prefill = p.quantizes_x = p.quantizes_h = p.unfused = false;
  if (p.rank() > 0) {
    p.prefill = true;
    p.unfused = plan.forces(kUnfused) || is_forced<SkinnyKernel>(plan) ||
                p.down.weights.k % 8 > 0 || !has_kernel(p.up, p.up.dtype, plan, p.rank()) ||
                !has_kernel(p.down, p.up.dtype, plan, p.rank());
    plan.note(kUnfused, p.unfused);
  } else if (wanted && !forces_decode && p.down.weights.k % 8 == 0) {
    // A wrapper then copies the weight. A raw op cannot, and reads it in place by the decode path.
    require(!p.unaligned || !plan.policy.wrapped, p.unaligned, kLayoutRefusal, ": ",
            kUnalignedRows);
    p.quantizes_x = p.quantizes.value_or(prefers_quantized_x(p)) &&
                    takes_quantized_x(p, p.up, plan) && takes_quantized_x(p, p.down, plan);
    p.quantizes_h = p.quantizes_x && gains_by_fp8_h(p, plan);
    p.prefill = p.quantizes_x ||
                (has_kernel(p.up, p.up.dtype, plan) && has_kernel(p.down, p.up.dtype, plan));
  }
  plan.note(kPrefill, p.prefill), plan.note(kDecode, !p.prefill);
  if (!p.prefill || p.unfused) plan.note(kStriped, false);
  if (!p.prefill || p.unfused || p.quantizes_h) plan.note(kSplitK, false);
}

}  // namespace gmg
