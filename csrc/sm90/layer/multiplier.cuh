// The warps that multiply, a slice of each stage each.
#pragma once

#include "sm90/layer/block.cuh"

namespace gmg::sm90::layer {

// The compiler would work these addresses out again for each stage, in a slow chain of uniform
// instructions, so they are kept in registers.
struct Cursor {
  uint32_t stage, barriers, phase;
  uint32_t tiles, sums_barriers, scale_slot;
};

template <class Format, class T>
struct Multiplier : Block<Format> {
  using B = Block<Format>;
  using B::s, B::common, B::tile, B::p, B::w, B::header, B::ring, B::kFormat, B::kSliceK,
      B::kPerScale, B::kWeightBytes, B::kMostStages, B::kTokenTiles;

  __device__ __forceinline__ Slice slice_of(int down, int across) const {
    const uint32_t lane_weights = Format::template lane_weights<128>() ^ across % 2 * 64;
    Slice slice{kept((across / 2 * tile.rows + 32 * down) * 128 + lane_weights),
                kept(s.x_start + across * s.group_rows * (2 * kSliceK) + Format::lane_x())};
    if constexpr (kFormat == WeightFormat::kFp8) {
      slice.scales[0] = kWeightBytes + 4 * ((across * tile.rows + 32 * down) / 16);
      slice.scales[1] = slice.scales[0] + 4, slice.scaled = w.scale;
    }
    return slice;
  }

  // Tiles are multiples of 16 rows apart, so a row's scales are as far off alignment in all of
  // them.
  __device__ __forceinline__ void place_scales(Slice& slice, int expert, int down,
                                               int across) const {
    slice.scale_step = 8 * s.scale_pitch;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = 32 * down + 16 * i + lane_id() / 4;
      uint32_t offset = row * s.scale_pitch;
      if (s.scale_loads == ScaleLoads::kCopies) {
        offset += (uint32_t(expert) * w.n + tile.weight_row(0, row)) * s.scales_of_row % 4;
      } else if (s.scale_loads == ScaleLoads::kWholeTiles && row >= tile.span) {
        offset += s.part_scale_bytes - tile.span * s.scale_pitch;
      }
      slice.scales[i] = kept(offset + across * (kSliceK / kPerScale) + Format::lane_scales());
    }
  }

  __device__ static Barrier& barrier_at(uint32_t address) {
    return *static_cast<Barrier*>(__cvta_shared_to_generic(address));
  }

  template <int N>
  __device__ __forceinline__ void multiply_tile(float (&sum)[2][N][4], const Slice& own, Cursor& at,
                                                const Cursor& start, int k, int own_k) const {
    // FP4's scales lie in the stage, or in a ring of their own. Two stages may share a box.
    const bool whole = s.scale_loads == ScaleLoads::kWholeTiles;
    const uint32_t tile_scales =
        whole ? start.stage + s.tile_scales + at.scale_slot * s.tile_scale_bytes : kWeightBytes;
#pragma unroll 1
    for (int done = 0; done < k; done += s.stage_k) {
      Slice slice = own.in(at.stage);
      if constexpr (kPerScale > 0) {
        const uint32_t scales = tile_scales + (at.stage & s.scale_stage_mask) +
                                (uint32_t(done) / kPerScale & s.scale_k_mask);
        slice.scales[0] = scales + own.scales[0], slice.scales[1] = scales + own.scales[1];
      }
      barrier_at(at.barriers).wait(at.phase);
      if (done + own_k < k) Format::template multiply<T, N, 128>(sum, slice);
      warp_arrive(barrier_at(at.barriers + sizeof header.full));
      at.stage += common.stage_bytes, at.barriers += sizeof(Barrier);
      if (at.barriers == start.barriers + common.stages * sizeof(Barrier))
        at.stage = start.stage, at.barriers = start.barriers, at.phase ^= 1;
    }
    if (++at.scale_slot == s.tile_scale_slots) at.scale_slot = 0;
  }

  // Of the weight rows [begin, end).
  __device__ __forceinline__ void multiply_item(const Slice& own, Cursor& at, const Cursor& start,
                                                int warp, int count, int width, int begin, int end,
                                                int k) const {
    with_token_tiles<kTokenTiles>(width, [&]<int N>() {
#pragma unroll 1
      for (int first = begin; first < end; first += tile.span, ++at.tiles) {
        float sum[2][N][4] = {};
        multiply_tile(sum, own, at, start, k, across(warp) * kSliceK);
        const uint32_t team = at.tiles % 2, full = at.sums_barriers + team * sizeof(Barrier);
        barrier_at(full + sizeof header.sums_full).wait(~(at.tiles / 2) % 2);
        const uint32_t sums =
            start.stage + common.stages * common.stage_bytes + team * common.sums_bytes;
        deposit(sum, static_cast<float*>(__cvta_shared_to_generic(sums)), tile, count, down(warp),
                across(warp));
        warp_arrive(barrier_at(full));
      }
    });
  }

  __device__ int down(int warp) const { return warp & (tile.rows / 32 - 1); }
  __device__ int across(int warp) const { return warp >> (tile.log_rows - 5); }

  // One loop takes the items of both GEMMs. ptxas must see that all of its branches are uniform, or
  // the stages' loop loses its uniform registers.
  __device__ __forceinline__ static void run(const B& first, int warp) {
    const auto address_of = [](const void* place) {
      return kept(cute::cast_smem_ptr_to_uint(place));
    };
    const Cursor start{.stage = address_of(first.ring),
                       .barriers = address_of(first.header.full),
                       .sums_barriers = address_of(first.header.sums_full)};

    // Item -1 is a rehearsal on spare barriers and whatever the ring holds before its first stage
    // is filled. It fetches the code, for each number of token tiles, while the previous kernel
    // runs and memory is not yet saturated.
    Cursor at{start.stage, start.barriers + kMostStages * 8, 1, 0, start.sums_barriers + 2 * 8, 0};
    Slice own{};
    int number = 0, placed_for = -1;
#pragma unroll 1
    for (int i = -first.rehearses();; ++i) {
      const Multiplier m{{first.all, first.memory, first.pair, first.pair ? number : 0}};
      const int down = m.down(warp), across = m.across(warp);
      if (placed_for != number) {
        own = m.slice_of(down, across), placed_for = number;
        if constexpr (kPerScale > 0) m.place_scales(own, 0, down, across);
      }
      int count = 0, begin = 0, end = 1, k = 1;
      if (i == 0) at = start;
      if (i >= 0) {
        const Work& work = m.await_item(i, begin, end);
        if (begin < 0) ++number, at.scale_slot = 0;
        if (number > first.pair) return;
        count = __shfl_sync(~0u, work.count, 0), k = m.w.k;
        if (count == 0) continue;
        if constexpr (kPerScale > 0) {
          if (m.s.scale_loads == ScaleLoads::kCopies)
            m.place_scales(own, work.expert, down, across);
        }
      }
      m.multiply_item(own, at, start, warp, count,
                      i >= 0 ? count : min(m.s.group_rows, 8 * (warp % kTokenTiles) + 1), begin,
                      end, k);
    }
  }
};

}  // namespace gmg::sm90::layer
