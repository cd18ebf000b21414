#include "plan/token_layer.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/registry.h"

namespace gmg {
namespace {

// What a block leaves of an SM's memory is L1, where the weights in flight need room.
constexpr int kMostSharedBytes = 131 << 10;

// TMA streams faster than loads to registers do, and the other kernels read an expert once for all
// of its tokens. Past this many pieces a block, that outweighs their slower start and end.
unsigned most_pieces(const Gpu& gpu) { return gpu.hopper ? 340 : 400; }

constexpr int kMostTokens = counter::kTiles - counter::kTickets;

// Whole tiles, loads of 16 bytes, and offsets within an expert of 32 bits.
bool suits(const ExpertGemm& gemm) {
  const Weights& w = gemm.weights;
  const int64_t row_bytes = int64_t{w.k} * bits_of(w.format) / 8;
  return w.experts > 0 && w.n > 0 && w.k > 0 && w.n <= 1 << 16 && w.k <= 1 << 16 &&
         w.n % kPieceRows == 0 &&
         (!gemm.activation.interleaved || w.scale_rows % kPieceRows == 0) &&
         std::max(w.expert_stride, w.n * w.line_stride) < int64_t{1} << 32 &&
         (reinterpret_cast<uintptr_t>(w.data) | w.expert_stride | w.line_stride | row_bytes) % 16 ==
             0;
}

TokenGemm cut_up(const ExpertGemm& gemm) {
  const Weights& w = gemm.weights;
  const Activation& activation = gemm.activation;
  TokenGemm cut{};
  cut.row_bytes = w.k * bits_of(w.format) / 8;
  cut.tiles = Divisor(w.n / kPieceRows), cut.pieces = Divisor(ceil_div(cut.row_bytes, kPieceBytes));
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
bool lay_out(const LayerProblem& p, const Gpu& gpu, TokenLayer& layer) {
  using namespace token_memory;
  const SlotSource& slots = p.up.slots;
  const WeightFormat format = p.up.weights.format;
  if (p.batch > std::min(kMostTokens, gpu.sms) || format != p.down.weights.format || p.rounded_x ||
      !suits(p.up) || !suits(p.down))
    return false;

  const int top_k = slots.rule.top_k;
  layer.up = p.up, layer.down = p.down, layer.top_k = Divisor(top_k);
  layer.log_places = std::bit_width(unsigned(top_k - 1));
  TokenGemm &up = layer.up_cut = cut_up(p.up), &down = layer.down_cut = cut_up(p.down);
  layer.blocks = Divisor(
      std::min<int>(gpu.sms / slots.tokens, std::max(top_k * up.tiles.value, down.tiles.value)));
  layer.down_span = ceil_div(down.tiles.value, layer.blocks.value);
  up.most_tiles = ceil_div(top_k * up.tiles.value, layer.blocks.value),
  down.most_tiles = top_k * layer.down_span;
  layer.down_outputs = round_up(kPieceRows * layer.down_span << layer.log_places, 32);
  if (kPieceRows * up.most_tiles > kTokenThreads) return false;

  int used = kAffine + 8 * (kTokenThreads + std::max<int>(layer.down_outputs, kTokenThreads));
  const auto take = [&](int bytes) { return std::exchange(used, used + round_up(bytes, 128)); };
  const int up_pieces = up.most_tiles * up.pieces.value,
            down_pieces = down.most_tiles * down.pieces.value;
  up.table = take(up_pieces * kEntryBytes), down.table = take(down_pieces * kEntryBytes);
  up.x = take(up.pieces.value * x_pitch(format)),
  down.x = take(top_k * down.pieces.value * x_pitch(format));
  layer.sums = take(std::max(up_pieces, down_pieces) * kSumsPitch);
  layer.selection = take(slots.logits ? slots.rule.selection_bytes() : 0);
  layer.shared_bytes = used, layer.tickets = p.up.table.counters;
  return used <= (gpu.hopper ? kMostSharedBytes : kPortableSharedBytes);
}

}  // namespace

const TokenKernel* plan_token_layer(const LayerProblem& p, const Gpu& gpu, TokenLayer& layer) {
  for (const TokenKernel& kernel : kernels<TokenKernel>()) {
    const bool runs = kernel.format == p.up.weights.format && kernel.dtype == p.up.dtype &&
                      lay_out(p, gpu, layer);
    if (kernel.name == forced_kernel) {
      require(runs, "forced kernel", kernel.name, " cannot run this problem");
      return &kernel;
    }
    if (!runs || is_forced<ExpertKernel>()) continue;
    const auto pieces = [](const TokenGemm& cut) { return cut.most_tiles * cut.pieces.value; };
    if (!is_forced<TokenKernel>() &&
        pieces(layer.up_cut) + pieces(layer.down_cut) <= most_pieces(gpu))
      return &kernel;
  }
  return nullptr;
}

}  // namespace gmg
