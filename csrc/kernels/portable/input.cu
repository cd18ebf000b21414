// Kernels that read a layer's input before its GEMMs do.

#include "kernels/shared/formats/fragment.cuh"
#include "kernels/shared/input.cuh"

namespace gmg {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;

bool is_whole(const Operand& x) {
  return x.spec.bits == 16 && x.has_aligned_lines() && x.k % kVector == 0;
}

// A thread for each 32 values.
template <class T, bool Whole>
__global__ void __launch_bounds__(kThreads) copy_rows(const __grid_constant__ RowCopy p) {
  const Operand& x = p.x;
  const uint32_t chunks = ceil_div(x.k, 32), stride = p.permutes ? 32 * chunks : x.k;
  launch_dependents();
  const int64_t end = int64_t{live_rows(p.live, x.rows)} * chunks;
#pragma unroll 1
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x; index < end;
       index += int64_t{gridDim.x} * kThreads) {
    const int row = index / chunks, first = 32 * (index - int64_t{row} * chunks);
    Words<4> values[4];
#pragma unroll
    for (int c = 0, at = first; c < 4; ++c, at += kVector) {
      if constexpr (Whole) {
        const auto* from =
            reinterpret_cast<const T*>(x.data + blockIdx.y * x.group_stride + row * x.row_stride);
        values[c] = bit_cast<Words<4>>(Vector<T>::template read<true>(from + at, x.k - at));
      } else {
        values[c] = bit_cast<Words<4>>(
            Vector<T>::rounded(InputRow<T>(x, blockIdx.y, row).read(at, x.k - at).value));
      }
    }
    T* to = static_cast<T*>(p.out.data) + (int64_t{blockIdx.y} * x.rows + row) * stride + first;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const Words<4> chunk =
          p.permutes ? k_permuted_chunk(j, [&](int c, int word) { return values[c][word]; })
                     : values[j];
      bit_cast<Vector<T>>(chunk).template write<Whole>(to + kVector * j,
                                                       stride - first - kVector * j);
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
  const int64_t blocks = ceil_div(int64_t{p.x.rows} * ceil_div(p.x.k, 32), kThreads);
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
