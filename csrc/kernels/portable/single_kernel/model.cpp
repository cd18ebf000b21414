// Whether a layer runs as the single kernel, and how that cuts it up.

#include <bit>

#include "kernels/single_kernel.h"

namespace gmg {
namespace {

// What a block leaves of an SM's memory is L1, where the weights in flight need room.
constexpr int kMaxSharedBytes = 131 << 10;

// TMA streams faster than loads to registers do, and the other kernels read an expert once for all
// of its tokens. Past this many register tiles a block, that outweighs their slower start and end.
// They start sooner for one token, which shows in FP8. With 4 bits, faster memory helps only this
// kernel.
double max_register_tiles(const QuantSpec& spec, int tokens, const GpuSpec& gpu) {
  if (!gpu.hopper) return 400;
  if (spec.bits == 8 && tokens == 1) return 220;
  return 340 + (spec.bits == 4) * 560 * std::max(gpu.memory_speed - 1, 0.);
}

constexpr int kMaxTokens = counter::kTiles - counter::kNextTile;

// Whole tiles, wide loads, and offsets within an expert of 32 bits.
bool suits(const SkinnyGemm& gemm) {
  const Operand& w = gemm.weights;

  return w.groups > 0 && w.rows > 0 && w.k > 0 && w.rows <= 1 << 16 && w.k <= 1 << 16 &&
         w.rows % kRegisterRows == 0 &&
         (!gemm.activation.interleaved || w.scale_rows % kRegisterRows == 0) &&
         std::max(w.group_stride, w.rows * w.row_stride) < int64_t{1} << 32 &&
         gemm.has_loadable_rows();
}

SingleGemm cut_up(const SkinnyGemm& gemm) {
  const Operand& w = gemm.weights;
  const Activation& activation = gemm.activation;
  SingleGemm cut{};
  cut.row_bytes = w.row_bytes();
  cut.tiles = Divisor(w.rows / kRegisterRows),
  cut.register_tiles = Divisor(ceil_div(cut.row_bytes, kRegisterBytes));
  cut.tile_step = activation.halves() ? 8 : 16;
  cut.lane_step = activation.interleaved ? 2 : 1;
  cut.bottom = activation.halves() ? w.rows / 2 : activation.interleaved ? 1 : 8;
  if (w.spec.group_k() > 0) {
    cut.scale_row_bytes = w.scale_groups.row_bytes, cut.scale_bytes = w.rows * cut.scale_row_bytes;
  } else if (w.scale) {
    cut.scale_row_bytes = 4 * w.scale_row_stride, cut.scale_bytes = 4 * w.scale_group_stride;
  }
  return cut;
}

// Returns whether the kernel can run the problem.
bool lay_out(const LayerProblem& p, const GpuSpec& gpu, SingleLayer& layer) {
  using namespace single_memory;
  const SlotSource& slots = p.up.slots;
  const QuantSpec& spec = p.up.weights.spec;
  if (p.batch > std::min(kMaxTokens, gpu.sms) || spec != p.down.weights.spec ||
      p.quantizes_input() || p.rounds(p.down.weights) || p.batch_invariant || !suits(p.up) ||
      !suits(p.down))
    return false;

  const int places = slots.places();
  layer.up = p.up, layer.down = p.down, layer.places = Divisor(places);
  layer.log_places = std::bit_width(unsigned(places - 1));
  SingleGemm &up = layer.up_cut = cut_up(p.up), &down = layer.down_cut = cut_up(p.down);
  layer.blocks = Divisor(
      std::min<int>(gpu.sms / slots.tokens, std::max(places * up.tiles.value, down.tiles.value)));
  layer.down_span = ceil_div(down.tiles.value, layer.blocks.value);
  layer.routed_tiles = slots.rule.top_k * up.tiles.value;
  layer.shared_tiles = slots.shared * up.tiles.value;
  up.max_tiles = ceil_div(layer.routed_tiles, layer.blocks.value) +
                 ceil_div(layer.shared_tiles, layer.blocks.value);
  down.max_tiles = places * layer.down_span;
  layer.down_outputs = round_up(kRegisterRows * layer.down_span << layer.log_places, 32);
  if (kRegisterRows * up.max_tiles > kSingleThreads) return false;

  int used = kAffine + 8 * (kSingleThreads + std::max<int>(layer.down_outputs, kSingleThreads));
  const auto take = [&](int bytes) { return std::exchange(used, used + round_up(bytes, 128)); };
  const int up_tiles = up.max_tiles * up.register_tiles.value,
            down_tiles = down.max_tiles * down.register_tiles.value;
  up.table = take(up_tiles * kEntryBytes), down.table = take(down_tiles * kEntryBytes);
  up.x = take(up.register_tiles.value * x_pitch(spec.bits)),
  down.x = take(places * down.register_tiles.value * x_pitch(spec.bits));
  layer.sums = take(std::max(up_tiles, down_tiles) * kSumsPitch);
  layer.selection = take(slots.logits ? slots.rule.selection_bytes() : 0);
  layer.shared_bytes = used, layer.share_counters = p.up.table.counters;
  return used <= (gpu.hopper ? kMaxSharedBytes : kPortableSharedBytes);
}

}  // namespace

const SingleKernel* select_single_kernel(const LayerProblem& p, SingleLayer& layer, Plan& plan) {
  return cheapest<SingleKernel>(plan, [&](const SingleKernel& kernel) {
    if (kernel.dtype != p.up.dtype || kernel.spec != p.up.weights.spec ||
        !lay_out(p, plan.gpu, layer))
      return kUnsupported;
    const auto count = [](const SingleGemm& cut) {
      return cut.max_tiles * cut.register_tiles.value;
    };
    // Memory delivers a shared expert while the router runs.
    const SlotSource& slots = p.up.slots;
    const bool faster =
        (count(layer.up_cut) + count(layer.down_cut)) * std::max(slots.rule.top_k, 1) <=
        max_register_tiles(kernel.spec, slots.tokens, plan.gpu) * slots.places();
    return plan.forces(kernel.name) || (faster && !is_forced<SkinnyKernel>(plan)) ? 0
                                                                                  : kUnsupported;
  });
}

}  // namespace gmg
