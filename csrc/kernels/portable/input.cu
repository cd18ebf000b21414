// Kernels that read a layer's input before its GEMMs do.

#include "kernels/shared/formats/fragment.cuh"
#include "kernels/shared/input.cuh"

namespace gmg {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;

bool is_whole(const Operand& x) {
  return x.spec.bits == 16 && x.has_aligned_lines() && x.k % kVector == 0;
}

// A warp copies a piece of a row at a time, and a lane every 32nd vector of that.
constexpr int kVectorsOfLane = 4, kPiece = 32 * kVectorsOfLane * kVector;

template <class T, bool Whole>
__global__ void __launch_bounds__(kThreads) copy_rows(const __grid_constant__ RowCopy p) {
  const Operand& x = p.x;
  const int pieces = ceil_div(x.k, kPiece), stride = p.permutes ? round_up(x.k, 32) : x.k;
  launch_dependents();
  const int64_t end = int64_t{live_rows(p.live, x.rows)} * pieces;
#pragma unroll 1
  for (int64_t index = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32; index < end;
       index += int64_t{gridDim.x} * kWarps) {
    const int row = index / pieces,
              first = kPiece * (index - int64_t{row} * pieces) + threadIdx.x % 32 * kVector;
    Vector<T> values[kVectorsOfLane];
#pragma unroll
    for (int i = 0, at = first; i < kVectorsOfLane; ++i, at += 32 * kVector) {
      if constexpr (Whole) {
        const auto* from =
            reinterpret_cast<const T*>(x.data + blockIdx.y * x.group_stride + row * x.row_stride);
        values[i] = Vector<T>::template read<true>(from + at, x.k - at);
      } else {
        values[i] = Vector<T>::rounded(InputRow<T>(x, blockIdx.y, row).read(at, x.k - at).value);
      }
    }
    T* to = static_cast<T*>(p.out.data) + (int64_t{blockIdx.y} * x.rows + row) * stride;
#pragma unroll
    for (int i = 0, at = first; i < kVectorsOfLane; ++i, at += 32 * kVector) {
      if (p.permutes) values[i] = bit_cast<Vector<T>>(k_permuted_chunk(bit_cast<uint4>(values[i])));
      values[i].template write<Whole>(to + at, stride - at);
    }
  }
  if (blockIdx.x == 0) grid_dependency_wait();
}

// A warp for each token.
template <class T, bool Whole>
__global__ void __launch_bounds__(kThreads, 1) shared_gates(const __grid_constant__ SharedGates p) {
  const int token = blockIdx.x * kWarps + threadIdx.x / 32;
  launch_dependents();
  if (token < p.x.rows) {
    float gate;
    if constexpr (Whole) {
      const auto* row = reinterpret_cast<const T*>(p.x.data + token * p.x.row_stride);
      gate = gate_of<T, true>(PlainRow<T, true>{row}, p.gate, p.x.k);
    } else {
      gate = gate_of<T, false>(InputRow<T>(p.x, 0, token), p.gate, p.x.k);
    }
    if (threadIdx.x % 32 == 0) p.out[token] = gate;
  }
  if (blockIdx.x == 0) grid_dependency_wait();
}

}  // namespace

void add_copy(const RowCopy& p, Plan& plan) {
  const int64_t blocks = ceil_div(int64_t{p.x.rows} * ceil_div(p.x.k, kPiece), kWarps);
  with_16_bit_type(p.out.dtype, [&]<class T>() {
    plan.add(p.permutes ? "k_permute" : "dequantize_rows",
             is_whole(p.x) ? copy_rows<T, true> : copy_rows<T, false>,
             {.blocks = p.live.grid(blocks, plan.gpu), .threads = kThreads, .pdl = p.beside}, p);
  });
}

void add_gates(const SharedGates& p, Plan& plan) {
  with_16_bit_type(p.dtype, [&]<class T>() {
    plan.add("shared_gates", is_whole(p.x) ? shared_gates<T, true> : shared_gates<T, false>,
             {.blocks = ceil_div(p.x.rows, kWarps), .threads = kThreads, .pdl = p.beside}, p);
  });
}

}  // namespace gmg
