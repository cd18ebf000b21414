// The warps that multiply, a warp tile of each stage each.
#pragma once

#include "kernels/sm90/skinny_gemm/block.cuh"

namespace gmg::sm90::skinny {

// The compiler would work these addresses out again for each stage, in a slow path of uniform
// instructions, so they are kept in registers.
struct Cursor {
  uint32_t stage, barriers, phase;
  uint32_t tiles, sums_barriers, scale_slot;
};

template <class Format, class T>
struct Consumer : Block<Format> {
  using B = Block<Format>;
  using B::s, B::common, B::tile, B::p, B::w, B::header, B::pipeline, B::kWarpTileK, B::kPerScale,
      B::kWeightBytes, B::kMaxStages, B::kTokenTiles;

  __device__ __forceinline__ WarpTile warp_tile_of(int down, int across) const {
    const uint32_t lane_weights = Format::template lane_weights<128>() ^ across % 2 * 64;
    WarpTile warp_tile{
        kept((across / 2 * tile.rows + 32 * down) * 128 + lane_weights),
        kept(s.x_start + across * s.group_rows * (2 * kWarpTileK) + Format::lane_x())};
    if constexpr (Format::kRagged) {
      constexpr int kLine = skinny_stage::persistent::kRaggedLineBytes;
      const int odd = lane_id() / 4 % 2,
                line = across / 2 * tile.rows + odd * tile.rows / 2 + 16 * down + lane_id() / 8;
      if (!s.aligned)
        warp_tile.weights = kept(line * kLine + across % 2 * 64 + lane_id() % 4 * 16 + odd * 8);
      warp_tile.weight_step = s.aligned ? 8 * 128 : 4 * kLine;
    }
    if constexpr (Format::kBlockScales) {
      warp_tile.scales[0] = kWeightBytes + 4 * ((across * tile.rows + 32 * down) / 16);
      warp_tile.scales[1] = warp_tile.scales[0] + 4, warp_tile.scaled = w.scale;
    }
    return warp_tile;
  }

  // Tiles are multiples of 16 rows apart, so a row's scales are as far off alignment in all of
  // them.
  __device__ __forceinline__ void place_scales(WarpTile& warp_tile, int expert, int down,
                                               int across) const {
    warp_tile.scale_step = 8 * s.scale_pitch;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = 32 * down + 16 * i + lane_id() / 4;
      uint32_t offset = row * s.scale_pitch;
      if (s.scale_loads == ScaleLoads::kCopies) {
        offset += (uint32_t(expert) * w.rows + tile.weight_row(0, row)) * s.scales_of_row % 4;
      } else if (s.scale_loads == ScaleLoads::kWholeTiles && row >= tile.span) {
        offset += s.part_scale_bytes - tile.span * s.scale_pitch;
      }
      warp_tile.scales[i] =
          kept(offset + Format::scale_byte(w.scale_groups, across * kWarpTileK + Format::lane_k()));
    }
  }

  __device__ static Barrier& barrier_at(uint32_t address) {
    return *static_cast<Barrier*>(__cvta_shared_to_generic(address));
  }

  template <int N>
  __device__ __forceinline__ void multiply_tile(float (&sum)[2][N][4], const WarpTile& own,
                                                Cursor& at, const Cursor& start, int k,
                                                int own_k) const {
    // Scale groups lie in the stage, or in a pipeline of their own. Two stages may share a box.
    const bool whole = s.scale_loads == ScaleLoads::kWholeTiles;
    const uint32_t tile_scales =
        whole ? start.stage + s.tile_scales + at.scale_slot * s.tile_scale_bytes
              : this->scales_start();
#pragma unroll 1
    for (int done = 0; done < k; done += s.stage_k) {
      WarpTile warp_tile = own.in(at.stage);
      if constexpr (kPerScale > 0) {
        const uint32_t scales = tile_scales + (at.stage & s.scale_stage_mask) +
                                (Format::scale_byte(w.scale_groups, done) & s.scale_k_mask);
        warp_tile.groups = w.scale_groups;
        warp_tile.scales[0] = scales + own.scales[0], warp_tile.scales[1] = scales + own.scales[1];
      }
      barrier_at(at.barriers).wait(at.phase);
      if (done + own_k < k) Format::template multiply<T, N, 128>(sum, warp_tile);
      warp_arrive(barrier_at(at.barriers + sizeof header.full));
      at.stage += common.stage_bytes, at.barriers += sizeof(Barrier);
      if (at.barriers == start.barriers + common.stages * sizeof(Barrier))
        at.stage = start.stage, at.barriers = start.barriers, at.phase ^= 1;
    }
    if (++at.scale_slot == s.tile_scale_slots) at.scale_slot = 0;
  }

  // Of the weight rows [begin, end).
  __device__ __forceinline__ void multiply_work(const WarpTile& own, Cursor& at,
                                                const Cursor& start, int warp, int count, int width,
                                                int begin, int end, int k) const {
    with_token_tiles<kTokenTiles>(width, [&]<int N>() {
#pragma unroll 1
      for (int first = begin; first < end; first += tile.span, ++at.tiles) {
        float sum[2][N][4] = {};
        multiply_tile(sum, own, at, start, k, across(warp) * kWarpTileK);
        const uint32_t warpgroup = at.tiles % 2,
                       full = at.sums_barriers + warpgroup * sizeof(Barrier);
        barrier_at(full + sizeof header.sums_full).wait(~(at.tiles / 2) % 2);
        const uint32_t sums =
            start.stage + common.stages * common.stage_bytes + warpgroup * common.sums_bytes;
        deposit(sum, static_cast<float*>(__cvta_shared_to_generic(sums)), tile, count, down(warp),
                across(warp));
        warp_arrive(barrier_at(full));
      }
    });
  }

  __device__ int down(int warp) const { return warp & (tile.rows / 32 - 1); }
  __device__ int across(int warp) const { return warp >> (tile.log_rows - 5); }

  // One loop takes the work tiles of both GEMMs. ptxas must see that all of its branches are
  // uniform, or the stages' loop loses its uniform registers.
  __device__ __forceinline__ static void run(const B& first, int warp) {
    const auto address_of = [](const void* place) {
      return kept(cute::cast_smem_ptr_to_uint(place));
    };
    const Cursor start{.stage = address_of(first.pipeline),
                       .barriers = address_of(first.header.full),
                       .sums_barriers = address_of(first.header.sums_full)};

    // Work tile -1 is a warm-up on spare barriers and whatever the pipeline holds before its
    // first stage is filled. It fetches the code, for each number of token tiles, while the
    // previous kernel runs and memory is not yet saturated.
    Cursor at{start.stage, start.barriers + kMaxStages * 8, 1, 0, start.sums_barriers + 2 * 8, 0};
    WarpTile own{};
    int number = 0, placed_for = -1;
#pragma unroll 1
    for (int i = -first.warms_up();; ++i) {
      const Consumer m{{first.all, first.memory, first.pair, first.pair ? number : 0}};
      const int down = m.down(warp), across = m.across(warp);
      if (placed_for != number) {
        own = m.warp_tile_of(down, across), placed_for = number;
        if constexpr (kPerScale > 0) m.place_scales(own, 0, down, across);
      }
      int count = 0, begin = 0, end = 1, k = 1;
      if (i == 0) at = start;
      if (i >= 0) {
        const Work& work = m.await_work(i, begin, end);
        if (begin < 0) ++number, at.scale_slot = 0;
        if (number > first.pair) return;
        count = __shfl_sync(~0u, work.count, 0), k = m.w.k;
        if (count == 0) continue;
        if constexpr (kPerScale > 0) {
          if (m.s.scale_loads == ScaleLoads::kCopies)
            m.place_scales(own, m.w.index_of(work.expert), down, across);
        }
      }
      m.multiply_work(own, at, start, warp, count,
                      i >= 0 ? count : min(m.s.group_rows, 8 * (warp % kTokenTiles) + 1), begin,
                      end, k);
    }
  }
};

}  // namespace gmg::sm90::skinny
