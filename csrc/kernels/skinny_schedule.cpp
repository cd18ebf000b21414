#include "kernels/skinny_schedule.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace gmg {
namespace {

void lay_out_stage(SkinnySchedule& s, const SkinnyGemm& gemm) {
  using namespace skinny_stage;
  const Operand& w = gemm.weights;
  s.has_block_scales = w.spec.has_block_scales();
  int scale_bytes = s.has_block_scales ? 128 : 0;
  if (w.spec.group_k() > 0) {
    const int of_stage = w.scale_groups.byte(s.stage_k);
    const auto aligned = [&](int64_t bytes) {
      return (bytes | reinterpret_cast<uintptr_t>(w.scale)) % 16 == 0;
    };
    // A warp tile that K ends in reads up to a warp tile's scales past its row.
    const int64_t part_bytes = round_up(
        int64_t{s.tile.span} * s.scales_of_row + std::max<int>(w.scale_groups.byte(128), 16), 128);
    const int64_t tile_bytes = s.tile.rows / s.tile.span * part_bytes;
    const int slots = ceil_div(persistent::kMaxStages - 1, ceil_div(w.k, s.stage_k)) + 1;
    const bool whole_tiles =
        aligned(int64_t{s.tile.part_rows} * s.scales_of_row) && slots * tile_bytes <= 48 << 10;
    // Boxes would bring the few scales of long groups several times.
    if (aligned(s.scales_of_row) && !(whole_tiles && w.scale_groups.log_values > 5)) {
      s.scale_loads = ScaleLoads::kBoxes;
      s.scale_pitch = of_stage == 128 ? 144 : std::max(of_stage, 16);  // 128 would be swizzled
      scale_bytes = s.tile.rows * s.scale_pitch;
    } else if (whole_tiles) {
      s.scale_loads = ScaleLoads::kWholeTiles, s.scale_pitch = s.scales_of_row;
      s.tile_scale_slots = slots, s.tile_scale_bytes = tile_bytes, s.part_scale_bytes = part_bytes;
    } else {
      scale_bytes = s.tile.rows * s.scale_pitch;
    }
  }
  const bool whole = s.scale_loads == ScaleLoads::kWholeTiles;
  s.scale_stage_mask = whole ? 0 : ~0u, s.scale_k_mask = whole                                 ? ~0u
                                                         : s.scale_loads == ScaleLoads::kBoxes ? 15
                                                                                               : 0;
  s.scales_start =
      persistent::kWeightBytes / 128 * (s.aligned ? 128 : persistent::kRaggedLineBytes);
  s.x_start = s.scales_start + scale_bytes;
  s.stage_bytes = round_up(s.x_start + x_bytes(w.spec, s.tile.across, s.group_rows), 1024);
  s.sums_bytes = sums_bytes(s.tile.rows, s.tile.across, s.group_rows);
}

// Past the pipeline lie two places for sums, and then each GEMM's pipeline of whole tiles' scales.
void lay_out_pipeline(std::initializer_list<SkinnySchedule*> gemms) {
  using namespace skinny_stage;
  int stage_bytes = 0, sums_bytes = 0, scale_bytes = 0;
  for (const SkinnySchedule* s : gemms) {
    stage_bytes = std::max(stage_bytes, s->stage_bytes);
    sums_bytes = std::max(sums_bytes, s->sums_bytes);
    scale_bytes += s->tile_scale_slots * s->tile_scale_bytes;
  }
  const int sums = round_up(2 * sums_bytes, 128);
  const int rest = persistent::kHeaderBytes + sums + scale_bytes;
  // What a block leaves goes to L1, where every cp.async in flight holds a line.
  const int spacious = ((131 << 10) - rest) / stage_bytes,
            most = ((227 << 10) - rest) / stage_bytes;
  // Large groups have large stages, but most leave their room for x unused. Block scales are few
  // copies, and need little of L1.
  const SkinnySchedule& first = **gemms.begin();
  const int least = first.group_rows > 16 && first.has_block_scales ? 6 : 4;
  const int stages = std::min({std::max(spacious, least), most, persistent::kMaxStages});
  int used = stages * stage_bytes + sums;
  for (SkinnySchedule* s : gemms) {
    s->stages = stages, s->stage_bytes = stage_bytes, s->sums_bytes = sums_bytes;
    s->tile_scales = std::exchange(used, used + s->tile_scale_slots * s->tile_scale_bytes);
    // Over half of an SM's memory, so that no SM gets two blocks while another has none.
    s->shared_bytes = std::max(rest + stages * stage_bytes, 116 << 10);
  }
}

}  // namespace

SkinnySchedule tile_geometry(const SkinnyGemm& gemm, const SkinnyKernel& kernel, int group_rows,
                             const GpuSpec& gpu) {
  using namespace skinny_stage;
  const Operand& w = gemm.weights;
  const int tile_rows = kernel.weight_rows;
  const bool transposed = !w.k_major;
  const int parts = gemm.activation.halves() ? 2 : 1, across = warps_across(tile_rows);
  const auto log2 = [](int value) { return std::countr_zero(static_cast<unsigned>(value)); };

  SkinnySchedule s{};
  const SkinnyTile& tile = s.tile = {tile_rows,    log2(tile_rows),   across,
                                     log2(across), tile_rows / parts, w.rows / parts};
  s.stage_k = across * warp_tile_k(w.spec.bits);
  s.x_start = kWeightBytes + scale_bytes(w.spec, tile_rows);
  const int later_stages = std::max(ceil_div(w.k, s.stage_k) - 1, 0);
  const auto steps = [&](int64_t stage, int64_t row) {
    return Steps{stage, tile.span * row - later_stages * stage};
  };

  const int64_t line_bytes = transposed ? 2 * tile.part_rows : w.row_bytes();
  s.aligned = w.has_aligned_lines() && (kernel.persistent() || line_bytes % 16 == 0);
  s.half_aligned = w.has_aligned_lines(8);
  // A narrow tile shares each line of L2 with its neighbours. Measured: keeping those lines gains
  // up to an eighth of a layer's time on an H100, and nothing on an H200.
  s.keeps_lines = transposed && tile.span < 64 && gemm.slots.tokens > 0 && gpu.has_slow_memory();
  const int columns = transposed ? tile_rows / kWarpTileRows : across, lines = kThreads / columns;
  s.log_columns = log2(columns);
  s.column_bytes = lines * kWarpTileBytes + 64;
  s.quarter_bytes = lines / 4 * kWarpTileBytes;
  for (int i = 0; i < 4; ++i) {
    const int line = i * lines / 4;
    s.quarter_line[i] = transposed ? line : line % tile.span;
    s.quarter_offset[i] = (transposed ? line : tile.weight_row(0, line)) * w.line_stride();
  }
  s.weight_steps = transposed ? steps(s.stage_k * w.line_stride(), 2)
                              : steps(across * kWarpTileBytes, w.line_stride());

  if (w.spec.group_k() > 0) {
    const int of_stage = w.scale_groups.byte(s.stage_k);
    s.scales_of_row = w.scale_groups.row_bytes;
    s.scale_pitch = std::max({of_stage, 1 << w.scale_groups.log_bytes, 4}) + 4;
    s.x_start = kWeightBytes + tile_rows * s.scale_pitch;
    s.half_scale_offset = int64_t{tile.weight_row(0, tile_rows / 2)} * s.scales_of_row;
    s.scale_steps = steps(of_stage, s.scales_of_row);
  }
  s.group_rows = group_rows;
  s.shared_bytes = blocks_on_sm(w.spec, kernel.tokens) > 2 ? kSmallBudget
                   : gpu.hopper                            ? kHopperBudget
                                                           : kBudget;
  if (w.spec.has_float_scales())
    s.shared_bytes =
        std::max(s.shared_bytes, 2 * bytes(w.spec, s.x_start, tile_rows, across, group_rows));
  if (kernel.persistent()) lay_out_stage(s, gemm), lay_out_pipeline({&s});
  return s;
}

bool SkinnyPair::share_pipeline() {
  lay_out_pipeline({&up_schedule, &down_schedule});
  return up_schedule.stages >= skinny_stage::kMinStages;
}

}  // namespace gmg
