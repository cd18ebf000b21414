// Fills the skinny GEMM's stages, with every thread of the block. Whatever lies past the end of N
// or K arrives as zeros.
#pragma once

#include "kernels/shared/formats/warp_tile.cuh"
#include "kernels/shared/skinny_work.cuh"

namespace gmg {

// Weights and their scales, stage after stage and tile after tile.
template <class Format>
class WeightLoader {
  static constexpr bool kTransposed = Format::kTransposed;
  static constexpr int kBits = Format::kBits, kPerScale = Format::kGroupK;
  static constexpr int kWarpTileK = skinny_stage::warp_tile_k(Format::kBits);
  // A row's, in a warp tile.
  static constexpr int kScaleWords = kPerScale ? kWarpTileK / kPerScale / 4 : 0;

 public:
  int first, k = 0;  // of the next stage

  __device__ __forceinline__ WeightLoader(const Operand& w, const SkinnySchedule& s, int expert,
                                          int begin)
      : first(begin), w(w), s(s), expert(expert) {
    const uint32_t chunk = threadIdx.x & ((4 << s.log_columns) - 1),
                   line = threadIdx.x >> (2 + s.log_columns);
    to = kept(chunk / 4 * s.column_bytes + chunk_offset<64>(line, chunk % 4));
    from = w.values_of(expert);
    if constexpr (kTransposed) {
      from += line * w.k_stride + 2 * s.tile.weight_row(begin, 8 * chunk);
      first_end = s.tile.rows_left(0, 8 * chunk), k_end = w.k - line;
    } else {
      from += (begin + line) * w.row_stride + 16 * chunk;
      first_end = s.tile.part_rows - line, k_end = w.k - chunk * (128 / kBits);
    }

    if constexpr (kPerScale > 0) {
      const int log_words = s.tile.log_across + kScaleWords - 1;
      const int row = threadIdx.x >> log_words, word = threadIdx.x & ((1 << log_words) - 1);
      first_scale = w.scale_bytes_of(expert) + int64_t{begin} * s.scales_of_row;
      scale_from = first_scale + int64_t{s.tile.weight_row(0, row)} * s.scales_of_row + 4 * word;
      scale_to = kept(skinny_stage::kWeightBytes + row * s.scale_pitch + 4 * word);
      scale_first_end = kept(s.tile.rows_left(0, row)),
      scale_k_end = kept(w.k - 4 * kPerScale * word);
    }
  }

  // A warp's warp tile of the stage at address 0.
  __device__ __forceinline__ WarpTile warp_tile(int down, int across, uint32_t x) const {
    const int line = 32 * (kTransposed ? across : down), column = kTransposed ? down : across;
    WarpTile warp_tile{
        uint32_t(column * s.column_bytes + line * 64) + Format::template lane_weights<64>(),
        x + Format::lane_x()};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = 32 * down + 16 * i + lane_id() / 4;
      if constexpr (kPerScale > 0) {
        // Tiles are multiples of 16 rows apart, so a row is as far off alignment in all of them.
        const uint32_t address =
            reinterpret_cast<uintptr_t>(first_scale) + s.tile.weight_row(0, row) * s.scales_of_row;
        warp_tile.scales[i] =
            kept(skinny_stage::kWeightBytes + row * s.scale_pitch + address % 4 +
                 Format::scale_byte(w.scale_groups, across * kWarpTileK + Format::lane_k()));
        warp_tile.scale_step = 8 * s.scale_pitch, warp_tile.groups = w.scale_groups;
      } else if constexpr (Format::kBlockScales) {
        warp_tile.scales[i] = skinny_stage::kWeightBytes + 4 * (across * s.tile.rows + row);
        warp_tile.scale_step = 8 * 4, warp_tile.scaled = w.scale;
      }
    }
    return warp_tile;
  }

  __device__ __forceinline__ void load_next(uint32_t stage) {
    const int lines_left = kTransposed ? k_end - k : first_end - first;
    const int values_left = kTransposed ? first_end - first : k_end - k;
    if (s.aligned) [[likely]] {
      const int room = values_left > 0 ? lines_left : 0;
      const uint64_t policy =
          kTransposed && s.keeps_lines ? evict_normal_policy() : evict_first_policy();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        copy16(stage + to + i * s.quarter_bytes, i ? from + s.quarter_offset[i] : from,
               room > (i ? s.quarter_line[i] : 0), policy);
      }
    } else if (kPerScale == 16 && s.half_aligned) {
      // What is left out has scales of zero, or is not stored.
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        copy8_if(lines_left > s.quarter_line[i / 2] && values_left > i % 2 * 16,
                 stage + to + i / 2 * s.quarter_bytes + i % 2 * 8,
                 from + s.quarter_offset[i / 2] + i % 2 * 8);
      }
    } else {
#pragma unroll 1
      for (int i = 0; i < 4; ++i) {
        copy16_unaligned(stage + to + i * s.quarter_bytes, from + s.quarter_offset[i],
                         lines_left > s.quarter_line[i] ? min(values_left, 32) * kBits / 8 : 0);
      }
    }
    if constexpr (Format::kFloatScales) {
      load_float_scales(stage);
    } else if constexpr (kPerScale > 0) {
      load_scale_bytes(stage + scale_to);
    }
    if constexpr (Format::kBlockScales) load_block_scales(stage);

    k += s.stage_k;
    const bool next_tile = k >= w.k;
    from += next_tile ? s.weight_steps.tile : s.weight_steps.stage;
    if constexpr (kPerScale > 0) scale_from += next_tile ? s.scale_steps.tile : s.scale_steps.stage;
    if (next_tile) k = 0, first += s.tile.span;
  }

 private:
  // Where an expert's scales are whole words, so is a row's last word within the tensor.
  __device__ __forceinline__ void copy_scale_word(uint32_t to, const uint8_t* from,
                                                  int available) const {
    available > 0 && w.rows % 4 == 0 ? copy4_first(to, from, min(available, 4))
                                     : copy4_partial(to, from, available);
  }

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
        copy_scale_word(word_to, word_from - before, available);
        if (last_word) copy_scale_word(word_to + 4, word_from - before + 4, available - 4);
      }
    }
  }

  __device__ __forceinline__ void load_float_scales(uint32_t stage) const {
    const int row = threadIdx.x >> s.tile.log_across;
    Format::copy_groups(
        w, stage + skinny_stage::kWeightBytes + row * s.scale_pitch,
        w.scale_bytes_of(expert) + int64_t{s.tile.weight_row(first, row)} * s.scales_of_row,
        s.tile.rows_left(first, row) > 0, k, s.stage_k, threadIdx.x & (s.tile.across - 1),
        s.tile.across);
  }

  // A copy for each row of each warp tile, since gate's and up's rows may start anywhere in a
  // block.
  __device__ __forceinline__ void load_block_scales(uint32_t stage) const {
    if (!w.scale) return;
    const int row = threadIdx.x & (s.tile.rows - 1);
    const int own_k = k + (threadIdx.x >> s.tile.log_rows) * kWarpTileK;
    copy4(stage + skinny_stage::kWeightBytes + 4 * threadIdx.x,
          w.block_scale(expert, s.tile.weight_row(first, row), own_k),
          s.tile.rows_left(first, row) > 0 && own_k < w.k);
  }

  const Operand& w;
  const SkinnySchedule& s;
  const int expert;
  // This thread's first copy of each kind, and the values of `first` and `k` at which it runs out.
  const uint8_t *from, *scale_from, *first_scale;
  uint32_t to, scale_to;
  int first_end, k_end, scale_first_end, scale_k_end;
};

// The group's rows of x, as [warp tile across][token][the warp tile's share of K].
template <class Format>
class TokenLoader {
  static constexpr int kWarpTileK = skinny_stage::warp_tile_k(Format::kBits),
                       kChunks = kWarpTileK / 8;

 public:
  __device__ __forceinline__ TokenLoader(const SkinnyGemm& p, const SkinnySchedule& s, int count)
      : p(p), s(s), count(count) {
    const uint32_t chunk = threadIdx.x & (kChunks * s.tile.across - 1);
    first_token = threadIdx.x / kChunks >> s.tile.log_across, own_k = 8 * chunk;
    to = kept(warp_tile_offset(chunk / kChunks) + Format::x_offset(first_token, chunk % kChunks));
  }

  __device__ uint32_t warp_tile_offset(int across) const {
    return s.x_start + across * count * kWarpTileK * 2;
  }

  // The step between a thread's tokens is a multiple of every format's swizzle period.
  __device__ __forceinline__ void load(uint32_t stage, int k, const GroupRows& rows) const {
    if (first_token >= count) return;
    const int step = skinny_stage::kThreads / kChunks >> s.tile.log_across,
              left = p.weights.k - k - own_k;
    const uint8_t* column = p.x + 2 * uint32_t(k + own_k);
    uint32_t at = stage + to;
#pragma unroll 1
    for (int token = first_token; token < count; token += step, at += step * kWarpTileK * 2) {
      const uint8_t* from =
          column + uint64_t(uint32_t(rows.x_row[token])) * uint32_t(2 * p.weights.k);
      if (Format::kGroupK > 0 || p.weights.k % 8 == 0) {
        copy16(at, from, left > 0);
      } else {
        copy16_unaligned(at, from, 2 * min(left, 8));
      }
    }
  }

 private:
  const SkinnyGemm& p;
  const SkinnySchedule& s;
  const int count;
  int first_token, own_k;
  uint32_t to;
};

}  // namespace gmg
