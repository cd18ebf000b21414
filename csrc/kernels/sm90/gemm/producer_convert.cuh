// A warpgroup that fills stages where TMA cannot: it dequantises quantised weights, or gathers
// operands whose lines do not start at multiples of 16 bytes. Either way k becomes the contiguous
// axis.
#pragma once

#include "kernels/shared/device/global_load.cuh"
#include "kernels/shared/formats/fp8.cuh"
#include "kernels/sm90/gemm/block.cuh"

namespace gmg::sm90::grouped {

template <class S>
struct ConvertProducer : Block<S> {
  using B = Block<S>;
  using B::memory, B::p, typename B::PipelineState;
  using T = typename S::Element;
  static constexpr WeightFormat kFormat = S::kFormat;
  static constexpr int kThreads = 128;

  template <class Write>
  __device__ __forceinline__ void fill(PipelineState& at, Write write) const {
    memory.empty[at.stage].wait(at.phase ^ 1);
    write(this->address(at));
    fence_proxy_async();
    warp_arrive(memory.full[at.stage]);
    this->advance(at);
  }

  // Writes the rows [first, first + rows) of an operand, as zeros from `end` on.
  __device__ __forceinline__ void gather(const Operand& of, const Tile& tile, int k, int first,
                                         int rows, int end, uint32_t to) const {
    using Bits = std::conditional_t<S::kFp8, uint8_t, uint16_t>;
    constexpr int kValues = 16 / sizeof(T), kBatch = S::kFp8 ? 2 : 4;
    const int thread = threadIdx.x % kThreads;
    const int chunk = of.k_major ? thread % 8 : thread / 16, own_k = k + chunk * kValues;
    const uint8_t* column = of.data + tile.group * of.group_stride + own_k * of.k_stride;
#pragma unroll 1
    for (int row = of.k_major ? thread / 8 : thread % 16; row < rows; row += 16 * kBatch) {
      Bits values[kBatch][kValues];
#pragma unroll
      for (int i = 0; i < kBatch * kValues; ++i) {
        const int r = first + row + i / kValues * 16, j = i % kValues;
        const bool real = r < end && own_k + j >= tile.k_begin && own_k + j < tile.k_end;
        values[i / kValues][j] =
            real
                ? __ldg(reinterpret_cast<const Bits*>(column + r * of.row_stride + j * of.k_stride))
                : 0;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        store_shared(to + swizzled(row + 16 * i, 16 * chunk), bit_cast<uint4>(values[i]));
    }
  }

  __device__ __forceinline__ void gather_stages() const {
    PipelineState at;
    this->for_each_tile([&](const Tile& tile, uint32_t) {
#pragma unroll 1
      for (int left = B::stages_of(tile), k = B::first_k(tile); left > 0; --left, k += S::kStageK) {
        fill(at, [&](uint32_t stage) {
          gather(p.w, tile, k, tile.n, S::kWeightRows, p.n, stage);
          gather(p.x, tile, k, tile.row, tile.rows, tile.row + tile.rows, stage + S::kWBytes);
        });
      }
    });
  }

  // A stage's packed weights. `kLanes` adjacent threads share a row, and each has `kLanes` rows.
  static constexpr int kLanes = bits_of(kFormat) / 2, kValues = S::kStageK / kLanes,
                       kPerScale = values_per_scale(kFormat);
  struct Packed {
    Words<4> values[kLanes];
    uint32_t scales[kLanes];
  };

  __device__ __forceinline__ void request(Packed& packed, const uint8_t* const (&values)[kLanes],
                                          const uint8_t* const (&scales)[kLanes], int k) const {
    const bool real = k + threadIdx.x % kLanes * kValues < p.k;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      packed.values[i] = load_chunk(values[i] + k / 8 * bits_of(kFormat), real);
      if constexpr (kPerScale > 0)
        packed.scales[i] = load_ahead<std::conditional_t<kPerScale == 16, uint16_t, uint8_t>>(
            scales[i] + k / kPerScale, real);
    }
  }

  // Eight values from word `index` of a thread's FP4, in the order of k.
  __device__ __forceinline__ static uint4 dequantize_word(uint32_t codes, uint32_t scales,
                                                          int index) {
    e2m1::Pairs v;
    if constexpr (kFormat == WeightFormat::kMxfp4) {
      v = e2m1::dequantize_unscaled<T>(codes);
#pragma unroll
      for (uint32_t& pair : v.pair) pair = times_bfloat(pair, __ushort_as_bfloat16(scales << 7));
    } else if constexpr (kIsHalf<T>) {
      v = e2m1::dequantize(codes, e2m1::scale_at(scales, index / 2));
    } else {
      const __nv_bfloat162 two = e2m1::scales_to_bfloat(scales);
      v = e2m1::dequantize(codes, index < 2 ? two.x : two.y);
    }
    return {__byte_perm(v.pair[0], v.pair[1], 0x5410), __byte_perm(v.pair[2], v.pair[3], 0x5410),
            __byte_perm(v.pair[0], v.pair[1], 0x7632), __byte_perm(v.pair[2], v.pair[3], 0x7632)};
  }

  __device__ __forceinline__ static void dequantize(const Packed& packed, uint32_t stage) {
    const int thread = threadIdx.x % kThreads;
    const uint32_t own = stage + swizzled(thread / kLanes, thread % kLanes * 2 * kValues);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const Words<4>& w = packed.values[i];
#pragma unroll
      for (int chunk = 0; chunk < kValues / 8; ++chunk) {
        uint4 values;
        if constexpr (kFormat == WeightFormat::kFp8) {
          values = {Fp8::widen<T, 0>(w[2 * chunk]), Fp8::widen<T, 1>(w[2 * chunk]),
                    Fp8::widen<T, 0>(w[2 * chunk + 1]), Fp8::widen<T, 1>(w[2 * chunk + 1])};
        } else {
          values = dequantize_word(w[chunk], packed.scales[i], chunk);
        }
        store_shared((own ^ 16 * chunk) + i * (kThreads / kLanes) * 128, values);
      }
    }
  }

  // Two stages are in flight while two are dequantised.
  __device__ __forceinline__ void dequantize_stages() const {
    const Weights& w = p.packed;
    const int thread = threadIdx.x % kThreads;
    PipelineState at;
    this->for_each_tile([&](const Tile& tile, uint32_t) {
      if (tile.k_end == 0) return;
      const uint8_t *values[kLanes], *scales[kLanes];
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        const int64_t row = min(tile.n + thread / kLanes + i * (kThreads / kLanes), p.n - 1);
        values[i] =
            w.data + tile.group * w.expert_stride + row * w.line_stride + thread % kLanes * 16;
        if constexpr (kPerScale > 0)
          scales[i] =
              w.scale +
              ((int64_t{tile.group} * p.n + row) * p.k + thread % kLanes * kValues) / kPerScale;
      }
      Packed next[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) request(next[j], values, scales, j * S::kStageK);
#pragma unroll 1
      for (int k = 0; k < p.k; k += 2 * S::kStageK) {
        const Packed now[] = {next[0], next[1]};
#pragma unroll
        for (int j = 0; j < 2; ++j) request(next[j], values, scales, k + (2 + j) * S::kStageK);
        fill(at, [&](uint32_t stage) { dequantize(now[0], stage); });
        if (k + S::kStageK < p.k) fill(at, [&](uint32_t stage) { dequantize(now[1], stage); });
      }
    });
  }

  __device__ __forceinline__ void run() const {
    if constexpr (S::kSource == GemmSource::kElements) {
      gather_stages();
    } else {
      dequantize_stages();
    }
  }
};

}  // namespace gmg::sm90::grouped
