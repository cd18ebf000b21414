#include "ops/moe/single_kernel.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "common/registry.h"

namespace gmg {
namespace {

// What a block leaves of an SM's memory is L1, where the weights in flight need room.
constexpr int kMaxSharedBytes = 131 << 10;

// TMA streams faster than loads to registers do, and the other kernels read an expert once for all
// of its tokens. Past this many register tiles a block, that outweighs their slower start and end.
unsigned max_register_tiles(const GpuSpec& gpu) { return gpu.hopper ? 340 : 400; }

constexpr int kMaxTokens = counter::kTiles - counter::kNextTile;

// Whole tiles, loads of 16 bytes, and offsets within an expert of 32 bits.
bool suits(const SkinnyGemm& gemm) {
  const Weights& w = gemm.weights;
  const int64_t row_bytes = int64_t{w.k} * bits_of(w.format) / 8;
  return w.experts > 0 && w.n > 0 && w.k > 0 && w.n <= 1 << 16 && w.k <= 1 << 16 &&
         w.n % kRegisterRows == 0 &&
         (!gemm.activation.interleaved || w.scale_rows % kRegisterRows == 0) &&
         std::max(w.expert_stride, w.n * w.line_stride) < int64_t{1} << 32 &&
         (reinterpret_cast<uintptr_t>(w.data) | w.expert_stride | w.line_stride | row_bytes) % 16 ==
             0;
}

SingleGemm cut_up(const SkinnyGemm& gemm) {
  const Weights& w = gemm.weights;
  const Activation& activation = gemm.activation;
  SingleGemm cut{};
  cut.row_bytes = w.k * bits_of(w.format) / 8;
  cut.tiles = Divisor(w.n / kRegisterRows),
  cut.register_tiles = Divisor(ceil_div(cut.row_bytes, kRegisterBytes));
  cut.tile_step = activation.halves() ? 8 : 16;
  cut.lane_step = activation.interleaved ? 2 : 1;
  cut.bottom = activation.halves() ? w.n / 2 : activation.interleaved ? 1 : 8;
  if (const int values = values_per_scale(w.format)) {
    cut.scale_row_bytes = w.k / values, cut.scale_bytes = w.n * cut.scale_row_bytes;
  } else if (w.scale) {
    cut.scale_row_bytes = 4 * ceil_div(w.k, kFp8Block);
    cut.scale_bytes = w.n / w.scale_rows * ceil_div(w.scale_rows, kFp8Block) * cut.scale_row_bytes;
  }
  return cut;
}

// Returns whether the kernel can run the problem.
bool lay_out(const LayerProblem& p, const GpuSpec& gpu, SingleLayer& layer) {
  using namespace single_memory;
  const SlotSource& slots = p.up.slots;
  const WeightFormat format = p.up.weights.format;
  if (p.batch > std::min(kMaxTokens, gpu.sms) || format != p.down.weights.format || p.rounded_x ||
      !suits(p.up) || !suits(p.down))
    return false;

  const int top_k = slots.rule.top_k;
  layer.up = p.up, layer.down = p.down, layer.top_k = Divisor(top_k);
  layer.log_places = std::bit_width(unsigned(top_k - 1));
  SingleGemm &up = layer.up_cut = cut_up(p.up), &down = layer.down_cut = cut_up(p.down);
  layer.blocks = Divisor(
      std::min<int>(gpu.sms / slots.tokens, std::max(top_k * up.tiles.value, down.tiles.value)));
  layer.down_span = ceil_div(down.tiles.value, layer.blocks.value);
  up.max_tiles = ceil_div(top_k * up.tiles.value, layer.blocks.value),
  down.max_tiles = top_k * layer.down_span;
  layer.down_outputs = round_up(kRegisterRows * layer.down_span << layer.log_places, 32);
  if (kRegisterRows * up.max_tiles > kSingleThreads) return false;

  int used = kAffine + 8 * (kSingleThreads + std::max<int>(layer.down_outputs, kSingleThreads));
  const auto take = [&](int bytes) { return std::exchange(used, used + round_up(bytes, 128)); };
  const int up_tiles = up.max_tiles * up.register_tiles.value,
            down_tiles = down.max_tiles * down.register_tiles.value;
  up.table = take(up_tiles * kEntryBytes), down.table = take(down_tiles * kEntryBytes);
  up.x = take(up.register_tiles.value * x_pitch(format)),
  down.x = take(top_k * down.register_tiles.value * x_pitch(format));
  layer.sums = take(std::max(up_tiles, down_tiles) * kSumsPitch);
  layer.selection = take(slots.logits ? slots.rule.selection_bytes() : 0);
  layer.shared_bytes = used, layer.share_counters = p.up.table.counters;
  return used <= (gpu.hopper ? kMaxSharedBytes : kPortableSharedBytes);
}

}  // namespace

const SingleKernel* plan_single_kernel(const LayerProblem& p, const GpuSpec& gpu,
                                       SingleLayer& layer) {
  for (const SingleKernel& kernel : kernels<SingleKernel>()) {
    const bool runs = kernel.format == p.up.weights.format && kernel.dtype == p.up.dtype &&
                      lay_out(p, gpu, layer);
    if (kernel.name == forced_kernel) {
      require(runs, "forced kernel", kernel.name, " cannot run this problem");
      return &kernel;
    }
    if (!runs || is_forced<SkinnyKernel>()) continue;
    const auto register_tiles = [](const SingleGemm& cut) {
      return cut.max_tiles * cut.register_tiles.value;
    };
    if (!is_forced<SingleKernel>() &&
        register_tiles(layer.up_cut) + register_tiles(layer.down_cut) <= max_register_tiles(gpu))
      return &kernel;
  }
  return nullptr;
}

}  // namespace gmg
