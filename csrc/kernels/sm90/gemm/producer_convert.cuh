// The producer with a warpgroup that fills stages where TMA cannot: it dequantises weights, or
// gathers operands whose lines do not start at multiples of 16 bytes. Either way k becomes the
// contiguous axis.
#pragma once

#include "kernels/shared/formats/fragment.cuh"
#include "kernels/sm90/element_loads.cuh"
#include "kernels/sm90/gemm/producer_tma.cuh"

namespace gmg::sm90::gemm {

template <class S>
struct ConvertProducer : TmaProducer<S> {
  using B = Block<S>;
  using B::memory, B::p;
  using T = typename S::Element;
  using Format = typename S::Format;
  static constexpr int kThreads = 128;

  template <class Write>
  __device__ __forceinline__ void fill(PipelineState& at, Write write) const {
    memory.empty[at.stage].wait(at.phase ^ 1);
    write(this->address(at));
    fence_proxy_async();
    warp_arrive(memory.full[at.stage]);
    this->advance(at);
  }

  __device__ __forceinline__ void gather_stages() const {
    PipelineState at;
    this->for_each_tile([&](const Tile& tile, uint32_t) {
#pragma unroll 1
      for (int left = B::stages_of(tile), k = B::first_k(tile); left > 0; --left, k += S::kStageK) {
        fill(at, [&](uint32_t stage) {
          const auto gather = [&](const Operand& of, Interval rows, int lines, uint32_t to) {
            fill_by_elements<std::conditional_t<S::kFp8, uint8_t, uint16_t>>(
                of, tile.group, rows, lines, k, {tile.k_begin, tile.k_end}, to);
          };
          gather(p.w, {tile.n, p.n}, S::kWeightRows, stage);
          gather(p.x, {tile.row, tile.row + tile.rows}, tile.rows, stage + S::kWBytes);
        });
      }
    });
  }

  // A stage's packed weights. `kLanes` adjacent threads share a row, and each has `kLanes` rows.
  static constexpr int kLanes = Format::kBits / 2, kValues = S::kStageK / kLanes,
                       kPerScale = Format::kGroupK;
  using Scales = PrefetchedScales<T, Format, kLanes>;
  struct Packed {
    Words<4> values[kLanes];
    typename Scales::Requested scales[kLanes];
  };

  __device__ __forceinline__ void request(Packed& packed, const uint8_t* const (&values)[kLanes],
                                          const uint8_t* const (&scales)[kLanes], int k) const {
    const bool real = k + threadIdx.x % kLanes * kValues < p.k;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      packed.values[i] = load_chunk(values[i] + k / 8 * Format::kBits, real);
      if constexpr (kPerScale > 0) {
        packed.scales[i] = Scales::request(
            p.w.scale_groups, scales[i] + Format::scale_byte(p.w.scale_groups, k), real);
      }
    }
  }

  __device__ __forceinline__ void dequantize(const Packed& packed, uint32_t stage) const {
    const int thread = threadIdx.x % kThreads;
    const uint32_t own = stage + swizzled(thread / kLanes, thread % kLanes * 2 * kValues);
    [[maybe_unused]] const Scales scales(p.w.scale_groups, packed.scales);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const Words<4>& w = packed.values[i];
#pragma unroll
      for (int chunk = 0; chunk < kValues / 8; ++chunk) {
        uint4 values;
        if constexpr (Format::kBits == 8) {
          values = {Format::template widen<T, 0>(w[2 * chunk]),
                    Format::template widen<T, 1>(w[2 * chunk]),
                    Format::template widen<T, 0>(w[2 * chunk + 1]),
                    Format::template widen<T, 1>(w[2 * chunk + 1])};
        } else {
          values = bit_cast<uint4>(in_order(Format::dequantize(w[chunk], scales.of(i, chunk))));
        }
        store_shared((own ^ 16 * chunk) + i * (kThreads / kLanes) * 128, values);
      }
    }
  }

  // Two stages are in flight while two are dequantised.
  __device__ __forceinline__ void dequantize_stages() const {
    const Operand& w = p.w;
    const int thread = threadIdx.x % kThreads;
    PipelineState at;
    this->for_each_tile([&](const Tile& tile, uint32_t) {
      if (tile.k_end == 0) return;
      const uint8_t *values[kLanes], *scales[kLanes];
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        const int64_t row = min(tile.n + thread / kLanes + i * (kThreads / kLanes), p.n - 1);
        values[i] =
            w.data + tile.group * w.group_stride + row * w.row_stride + thread % kLanes * 16;
        if constexpr (kPerScale > 0)
          scales[i] = w.scale + (int64_t{tile.group} * p.n + row) * w.scale_groups.row_bytes +
                      Format::scale_byte(w.scale_groups, thread % kLanes * kValues);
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

  __device__ __forceinline__ void convert() const {
    if constexpr (!S::kDequantizes) {
      gather_stages();
    } else {
      dequantize_stages();
    }
  }
};

template <class Shape>
struct Stage<ConvertProducer, Shape> : Shape {
  static constexpr Producer kProducer =
      Shape::kDequantizes ? Producer::kDequantized : Producer::kElements;
  static constexpr Major kWMajor = Major::kK, kXMajor = Major::kK;
  static constexpr bool kConverts = true;
  static constexpr int kStep = Shape::kDequantizes ? 32 : 64, kArrivals = 4 + Shape::kDequantizes,
                       kConsumerRegisters = 176;
};

}  // namespace gmg::sm90::gemm
