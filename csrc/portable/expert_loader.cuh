// Fills the expert GEMM's stages, with every thread of the block. Whatever lies past the end of N
// or K arrives as zeros.
#pragma once

#include "formats/slice.cuh"
#include "parts/expert_work.cuh"

namespace gmg {

// Weights and their scales, stage after stage and tile after tile.
template <class Format>
class WeightLoader {
  static constexpr WeightFormat kFormat = Format::kFormat;
  static constexpr bool kTransposed = kFormat == WeightFormat::kTransposed;
  static constexpr int kBits = bits_of(kFormat), kPerScale = values_per_scale(kFormat);
  static constexpr int kSliceK = expert_stage::slice_k(kFormat);
  // A row's, in a slice.
  static constexpr int kScaleWords = kPerScale ? kSliceK / kPerScale / 4 : 0;

 public:
  int first, k = 0;  // of the next stage

  __device__ __forceinline__ WeightLoader(const Weights& w, const ExpertSchedule& s, int expert,
                                          int begin)
      : first(begin), w(w), s(s), expert(expert) {
    const uint32_t chunk = threadIdx.x & ((4 << s.log_columns) - 1),
                   line = threadIdx.x >> (2 + s.log_columns);
    to = kept(chunk / 4 * s.column_bytes + chunk_offset<64>(line, chunk % 4));
    from = w.data + expert * w.expert_stride;
    if constexpr (kTransposed) {
      from += line * w.line_stride + 2 * s.tile.weight_row(begin, 8 * chunk);
      first_end = s.tile.rows_left(0, 8 * chunk), k_end = w.k - line;
    } else {
      from += (begin + line) * w.line_stride + 16 * chunk;
      first_end = s.tile.part_rows - line, k_end = w.k - chunk * (128 / kBits);
    }

    if constexpr (kPerScale > 0) {
      const int log_words = s.tile.log_across + kScaleWords - 1;
      const int row = threadIdx.x >> log_words, word = threadIdx.x & ((1 << log_words) - 1);
      first_scale = w.scale + (int64_t{expert} * w.n + begin) * s.scales_of_row;
      scale_from = first_scale + int64_t{s.tile.weight_row(0, row)} * s.scales_of_row + 4 * word;
      scale_to = kept(expert_stage::kWeightBytes + row * s.scale_pitch + 4 * word);
      scale_first_end = kept(s.tile.rows_left(0, row)),
      scale_k_end = kept(w.k - 4 * kPerScale * word);
    }
  }

  // A warp's slice of the stage at address 0.
  __device__ __forceinline__ Slice slice(int down, int across, uint32_t x) const {
    const int line = 32 * (kTransposed ? across : down), column = kTransposed ? down : across;
    Slice slice{uint32_t(column * s.column_bytes + line * 64) + Format::template lane_weights<64>(),
                x + Format::lane_x()};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = 32 * down + 16 * i + lane_id() / 4;
      if constexpr (kPerScale > 0) {
        // Tiles are multiples of 16 rows apart, so a row is as far off alignment in all of them.
        const uint32_t address =
            reinterpret_cast<uintptr_t>(first_scale) + s.tile.weight_row(0, row) * s.scales_of_row;
        slice.scales[i] = kept(expert_stage::kWeightBytes + row * s.scale_pitch +
                               across * 4 * kScaleWords + address % 4 + Format::lane_scales());
        slice.scale_step = 8 * s.scale_pitch;
      } else if constexpr (kFormat == WeightFormat::kFp8) {
        slice.scales[i] = expert_stage::kWeightBytes + 4 * (across * s.tile.rows + row);
        slice.scale_step = 8 * 4, slice.scaled = w.scale;
      }
    }
    return slice;
  }

  __device__ __forceinline__ void load_next(uint32_t stage) {
    const int lines_left = kTransposed ? k_end - k : first_end - first;
    const int values_left = kTransposed ? first_end - first : k_end - k;
    if (s.aligned) [[likely]] {
      const int room = values_left > 0 ? lines_left : 0;
      const uint64_t policy = evict_first_policy();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        copy16(stage + to + i * s.quarter_bytes, i ? from + s.quarter_offset[i] : from,
               room > (i ? s.quarter_line[i] : 0), policy);
      }
    } else {
#pragma unroll 1
      for (int i = 0; i < 4; ++i) {
        copy16_unaligned(stage + to + i * s.quarter_bytes, from + s.quarter_offset[i],
                         lines_left > s.quarter_line[i] ? min(values_left, 32) * kBits / 8 : 0);
      }
    }
    if constexpr (kPerScale > 0) load_scale_bytes(stage + scale_to);
    if constexpr (kFormat == WeightFormat::kFp8) load_block_scales(stage);

    k += s.stage_k;
    const bool next_tile = k >= w.k;
    from += next_tile ? s.weight_steps.tile : s.weight_steps.stage;
    if constexpr (kPerScale > 0) scale_from += next_tile ? s.scale_steps.tile : s.scale_steps.stage;
    if (next_tile) k = 0, first += s.tile.span;
  }

 private:
  // A row of scales may start at any byte. Then the stage gets the aligned words around its share,
  // which is one more.
  __device__ __forceinline__ void load_scale_bytes(uint32_t first_to) const {
    const bool last_word = (~threadIdx.x & (kScaleWords * s.tile.across - 1)) == 0;
#pragma unroll
    for (int i = 0; i < kScaleWords; ++i) {
      const uint32_t word_to = first_to + i * (s.tile.rows / 2) * s.scale_pitch;
      const uint8_t* word_from = i ? scale_from + s.half_scale_offset : scale_from;
      const bool exists = first + (i ? s.quarter_line[2] : 0) < scale_first_end;
      if (s.scales_of_row % 4 == 0) {
        copy4(word_to, word_from, exists && k < scale_k_end);
      } else {
        const int before = reinterpret_cast<uintptr_t>(word_from) % 4;
        const int available = exists ? (scale_k_end - k) / kPerScale + before : 0;
        copy4_partial(word_to, word_from - before, available);
        if (last_word) copy4_partial(word_to + 4, word_from - before + 4, available - 4);
      }
    }
  }

  // A copy for each row of each slice, since gate's and up's rows may start anywhere in a block.
  __device__ __forceinline__ void load_block_scales(uint32_t stage) const {
    if (!w.scale) return;
    const int row = threadIdx.x & (s.tile.rows - 1);
    const int own_k = k + (threadIdx.x >> s.tile.log_rows) * kSliceK;
    copy4(stage + expert_stage::kWeightBytes + 4 * threadIdx.x,
          w.block_scale(expert, s.tile.weight_row(first, row), own_k),
          s.tile.rows_left(first, row) > 0 && own_k < w.k);
  }

  const Weights& w;
  const ExpertSchedule& s;
  const int expert;
  // This thread's first copy of each kind, and the values of `first` and `k` at which it runs out.
  const uint8_t *from, *scale_from, *first_scale;
  uint32_t to, scale_to;
  int first_end, k_end, scale_first_end, scale_k_end;
};

// The group's rows of x, as [slice across][token][the slice's share of K].
template <class Format>
class TokenLoader {
  static constexpr int kSliceK = expert_stage::slice_k(Format::kFormat), kChunks = kSliceK / 8;

 public:
  __device__ __forceinline__ TokenLoader(const ExpertGemm& p, const ExpertSchedule& s, int count)
      : p(p), s(s), count(count) {
    const uint32_t chunk = threadIdx.x & (kChunks * s.tile.across - 1);
    first_token = threadIdx.x / kChunks >> s.tile.log_across, own_k = 8 * chunk;
    to = kept(slice_offset(chunk / kChunks) + Format::x_offset(first_token, chunk % kChunks));
  }

  __device__ uint32_t slice_offset(int across) const {
    return s.x_start + across * count * kSliceK * 2;
  }

  // The step between a thread's tokens is a multiple of every format's swizzle period.
  __device__ __forceinline__ void load(uint32_t stage, int k, const GroupRows& rows) const {
    if (first_token >= count) return;
    const int step = expert_stage::kThreads / kChunks >> s.tile.log_across,
              left = p.weights.k - k - own_k;
    const uint8_t* column = p.x + 2 * uint32_t(k + own_k);
    uint32_t at = stage + to;
#pragma unroll 1
    for (int token = first_token; token < count; token += step, at += step * kSliceK * 2) {
      const uint8_t* from =
          column + uint64_t(uint32_t(rows.x_row[token])) * uint32_t(2 * p.weights.k);
      if (values_per_scale(Format::kFormat) > 0 || p.weights.k % 8 == 0) {
        copy16(at, from, left > 0);
      } else {
        copy16_unaligned(at, from, 2 * min(left, 8));
      }
    }
  }

 private:
  const ExpertGemm& p;
  const ExpertSchedule& s;
  const int count;
  int first_token, own_k;
  uint32_t to;
};

}  // namespace gmg
