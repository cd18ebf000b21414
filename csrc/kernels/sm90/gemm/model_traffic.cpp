#include "kernels/sm90/gemm/model_traffic.h"

namespace gmg {
namespace {

// About what L2 holds of data that all SMs use.
constexpr int64_t kKeptBytes = 24 << 20;

int mean_rows(const GemmProblem& p) { return p.likely_rows() / std::max(p.groups, 1); }

int64_t result_bytes(const GemmProblem& p) {
  return int64_t{p.likely_rows()} * p.n * size_of(p.out.dtype);
}

// How many tiles along n hold so many bytes of weights. One takes as long as 32 KiB, however small.
int tiles_for(int64_t bytes, const GemmKernel& kernel, const GemmProblem& p) {
  return ceil_div(bytes, std::max<int64_t>(kernel.weight_rows * p.w.row_bytes(), 32 << 10));
}

// Memory serves 256 bytes of a row at once faster than twice 128, even where L2 reads ahead. But a
// stage is then held back, which only a GEMM that memory binds can afford.
bool loads_in_twos(const GemmKernel& kernel, const GemmProblem& p, const GpuSpec& gpu,
                   const GemmSchedule& s) {
  const bool can = p.w.k_major && p.x.k_major && s.cluster == 1 && s.stages >= 4 &&
                   (kernel.producer == Producer::kTma ||
                    (kernel.producer == Producer::kGather && size_of(p.dtype) == 2));
  return can && gpu.has_slow_memory() && kernel.spec.bits > 4 && p.split == Split::kRows &&
         p.groups > 1 && mean_rows(p) <= 64;
}

// Whether L2 should give up the weights first, to keep a layer's result for the next kernel. A line
// then lasts only a moment, so it must serve one tile, and no stage that comes late.
bool streams_weights(const GemmKernel& kernel, const GemmProblem& p, const GemmSchedule& s) {
  const bool in_stripes = p.dependency.stripe_tiles > 0;
  if (!p.pdl || p.split != Split::kRows || (!in_stripes && result_bytes(p) >= kKeptBytes) ||
      2 * mean_rows(p) > s.tokens)
    return false;
  if (p.w.row_bytes() <= 256) return true;  // one load brings a whole row
  // Stages of 4 bits are slow, so L2 must then not read ahead. That pays only for many slots.
  const int64_t slots = int64_t{2} * p.likely_rows() * std::max(p.n, p.k);
  const bool pays = in_stripes || (slots >= kKeptBytes / 2 && slots <= kKeptBytes);
  return p.w.has_aligned_lines(128) && (kernel.spec.bits > 4 || (kernel.has_long_lines() && pays));
}

// What is read ahead of 4-bit weights may be gone before it is wanted: if they are streamed, or if
// it belongs to the end of the row before. Where several clusters read the same weights, reading
// ahead was measured to make some calls a quarter slower than the others.
int promotion_of(const GemmKernel& kernel, const GemmProblem& p, const GemmSchedule& s) {
  const bool wasted = (s.streams_w && kernel.spec.bits == 4) ||
                      (kernel.consumers == Consumers::kQuartered && p.w.straddles_lines());
  const bool reread = kernel.producer == Producer::kTma && s.cluster > 1 && mean_rows(p) >= 256;
  return !p.w.k_major || reread || (wasted && p.w.row_bytes() > 256) ? 128 : 256;
}

// A row's first line of L2 holds the end of the row before. In a long tile it would be gone when
// the last stages want it, and be read from memory again.
bool keeps_row_starts(const GemmKernel& kernel, const GemmProblem& p) {
  return kernel.consumers == Consumers::kQuartered && p.w.straddles_lines() &&
         p.w.row_stride == p.w.row_bytes() && p.w.row_bytes() > 768 && p.k_parts.log == 0;
}

}  // namespace

void schedule_traffic(const GemmKernel& kernel, const GemmProblem& p, const GpuSpec& gpu,
                      GemmSchedule& s) {
  s.loads_in_twos = loads_in_twos(kernel, p, gpu, s), s.streams_w = streams_weights(kernel, p, s);
  s.w_promotion = promotion_of(kernel, p, s), s.keeps_row_starts = keeps_row_starts(kernel, p);
  // Weights' gradients would push the operands out of L2, and nothing reads them soon.
  s.streams_out = p.split == Split::kK && p.out_rows() * p.n * size_of(p.out.dtype) > kKeptBytes;

  // A draw takes the scheduler about as long as 64 KiB of weights take to come.
  const int stripe = p.dependency.stripe_tiles;
  const bool short_tiles =
      p.dependency.awaited_tiles > 0 && mean_rows(p) <= 64 && p.k_parts.log == 0;
  s.drawn_tiles = stripe > 0 ? stripe : short_tiles ? tiles_for(64 << 10, kernel, p) : 1;
  s.draws_in_stripe = stripe > 0 ? 1 : ceil_div(s.n_blocks << p.k_parts.log, s.drawn_tiles);
  s.tiles_ahead = s.drawn_tiles > 1 || p.k < s.stages * kernel.stage_k / 2 ? 3 : 1;
}

// Stripes pay for a result that L2 cannot keep whole and that weighs beside the weights, where it
// can keep a few stripes and all of x, which each of them reads again. The combine gets no more of
// L2's bandwidth than its share of the SMs, and falls behind if most slots are empty. With 4 bits
// the SMs bind, so fewer can be spared and less is gained.
Striping striping_of(const GemmKernel& kernel, const GemmProblem& p, const GpuSpec& gpu) {
  if (kernel.producer != Producer::kGather || kernel.weight_rows % kStripeUnit != 0 ||
      p.capacity > 0 || p.groups > Dependency::kMaxGroups)
    return {};
  const bool four_bits = kernel.spec.bits == 4;
  const int all = ceil_div(p.n, kernel.weight_rows), rows = mean_rows(p),
            wanted = std::min(tiles_for(four_bits ? 64 << 10 : 96 << 10, kernel, p), all / 4),
            tiles = std::max(wanted, ceil_div(all, Dependency::kMaxStripes));
  const int64_t kept = int64_t{2} * p.likely_rows() * (tiles * kernel.weight_rows + int64_t{p.k});
  return {.tiles = tiles,
          .spare_sms = gpu.sms * std::clamp(rows, 16, 32) / (four_bits ? 300 : 176),
          .gains = gpu.has_slow_memory() && rows <= 32 && p.w.row_bytes() <= 64 * rows &&
                   result_bytes(p) > (1 + four_bits) * kKeptBytes && kept <= kKeptBytes / 2 &&
                   p.likely_rows() > p.rows / 2};
}

}  // namespace gmg
