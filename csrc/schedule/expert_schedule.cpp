#include "schedule/expert_schedule.h"

#include <algorithm>
#include <bit>

namespace gmg {

ExpertSchedule tile_geometry(const ExpertGemm& gemm, const ExpertKernel& kernel, int group_rows) {
  using namespace expert_stage;
  const Weights& w = gemm.weights;
  const int tile_rows = kernel.weight_rows;
  const bool transposed = w.format == WeightFormat::kTransposed;
  const int parts = gemm.activation.halves() ? 2 : 1, across = slices_across(tile_rows);
  const auto log2 = [](int value) { return std::countr_zero(static_cast<unsigned>(value)); };

  ExpertSchedule s{};
  const ExpertTile& tile =
      s.tile = {tile_rows, log2(tile_rows), across, log2(across), tile_rows / parts, w.n / parts};
  s.stage_k = across * slice_k(w.format);
  s.x_start = kWeightBytes + scale_bytes(w.format, tile_rows);
  const int later_stages = std::max(ceil_div(w.k, s.stage_k) - 1, 0);
  const auto steps = [&](int64_t stage, int64_t row) {
    return Steps{stage, tile.span * row - later_stages * stage};
  };

  const int64_t line_bytes = transposed ? 2 * tile.part_rows : int64_t{w.k} * bits_of(w.format) / 8;
  s.aligned =
      (reinterpret_cast<uintptr_t>(w.data) | w.expert_stride | w.line_stride | line_bytes) % 16 ==
      0;
  const int columns = transposed ? tile_rows / kSliceRows : across, lines = kThreads / columns;
  s.log_columns = log2(columns);
  s.column_bytes = lines * kSliceBytes + 64;
  s.quarter_bytes = lines / 4 * kSliceBytes;
  for (int i = 0; i < 4; ++i) {
    const int line = i * lines / 4;
    s.quarter_line[i] = transposed ? line : line % tile.span;
    s.quarter_offset[i] = (transposed ? line : tile.weight_row(0, line)) * w.line_stride;
  }
  s.weight_steps =
      transposed ? steps(s.stage_k * w.line_stride, 2) : steps(across * kSliceBytes, w.line_stride);

  if (const int values = values_per_scale(w.format)) {
    s.scales_of_row = w.k / values;
    s.scale_pitch = s.stage_k / values + 4;
    s.half_scale_offset = int64_t{tile.weight_row(0, tile_rows / 2)} * s.scales_of_row;
    s.scale_steps = steps(s.stage_k / values, s.scales_of_row);
  }
  s.group_rows = group_rows;
  if (kernel.persistent) {
    s.scale_pitch = persistent::scale_pitch(w.format, tile_rows);
    s.x_start = persistent::x_start(w.format, tile_rows);
    s.stage_bytes = persistent::bytes(w.format, tile_rows, group_rows);
    s.sums_bytes = persistent::sums_bytes(tile_rows, group_rows);
    // Past the ring lie the sums, what loads of x may overrun by, and selection's memory.
    const int selection = gemm.source == RowSource::kRouteToken ? gemm.slots.rule.selection_bytes() : 0;
    const int room = persistent::kSharedBytes - persistent::kHeaderBytes - std::max({2 * s.sums_bytes, kSlackBytes, selection});
    s.stages = std::min(room / s.stage_bytes, persistent::kMostStages);
  }
  return s;
}

}  // namespace gmg
