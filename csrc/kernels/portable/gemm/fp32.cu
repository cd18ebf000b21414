// The GEMM of kernels/gemm.h for FP32 operands, on every GPU. Tensor cores would round them, so it
// multiplies on the CUDA cores, and sums in the order of k.
//
// A thread has eight weight rows by its warp's eight tokens. The next stage waits in registers.

#include "kernels/gemm_model.h"
#include "kernels/portable/gemm/scheduler.cuh"

namespace gmg::portable {
namespace {

constexpr int kWidth = 64, kStageK = 16;

// One operand's share of a stage. Adjacent threads read adjacent values, whichever axis that is.
template <int Rows>
struct Staged {
  static constexpr int kEach = Rows * kStageK / kThreads;
  using Memory = float[kStageK][Rows + 4];

  const Operand& of;
  const int row = of.k_major ? threadIdx.x / kStageK : threadIdx.x % Rows,
            k = of.k_major ? threadIdx.x % kStageK : threadIdx.x / Rows;
  const int row_step = of.k_major ? kThreads / kStageK : 0,
            k_step = of.k_major ? 0 : kThreads / Rows;
  float values[kEach];

  // Of the rows from `first` on, `rows` exist, and of k from `begin` on, `left`.
  __device__ __forceinline__ void fetch(int group, int first, int rows, int begin, int left) {
    const uint8_t* from = of.data + group * of.group_stride + (first + row) * of.row_stride +
                          (begin + k) * of.k_stride;
    const int64_t step = row_step * of.row_stride + k_step * of.k_stride;
#pragma unroll
    for (int i = 0; i < kEach; ++i, from += step)
      values[i] = row + i * row_step < rows && k + i * k_step < left ? load<float>(from) : 0.f;
  }

  __device__ __forceinline__ void put(Memory& memory) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) memory[k + i * k_step][row + i * row_step] = values[i];
  }
};

struct alignas(16) Stage {
  Staged<kWeightRows>::Memory w;
  Staged<kWidth>::Memory x;
};

// This thread's j-th weight row.
__device__ int column_of(int j) { return j / 4 * 128 + 4 * lane_id() + j % 4; }

__device__ __forceinline__ void multiply(const GemmProblem& p, const GemmTile& tile, Stage& stage,
                                         float (&sum)[8][8]) {
  Staged<kWeightRows> w{p.w};
  Staged<kWidth> x{p.x};
  const auto fetch = [&](int k) {
    w.fetch(tile.group, tile.n, p.n - tile.n, k, tile.k_end - k);
    x.fetch(tile.group, tile.row, tile.rows, k, tile.k_end - k);
  };
  fetch(tile.k_begin);
#pragma unroll 1
  for (int first = tile.k_begin; first < tile.k_end; first += kStageK) {
    __syncthreads();
    w.put(stage.w), x.put(stage.x);
    __syncthreads();
    fetch(first + kStageK);
    if (8 * Block::warp() >= tile.rows) continue;
#pragma unroll
    for (int k = 0; k < kStageK; ++k) {
      float a[2][4], b[8];
      load_floats(&stage.w[k][column_of(0)], a[0]), load_floats(&stage.w[k][column_of(4)], a[1]);
      load_floats(&stage.x[k][8 * Block::warp()], b);
#pragma unroll
      for (int i = 0; i < 64; ++i) sum[i / 8][i % 8] += b[i / 8] * a[i / 4 % 2][i % 4];
    }
  }
}

__device__ __forceinline__ void write(const GemmProblem& p, const GemmTile& tile,
                                      const float (&sum)[8][8]) {
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const int n = tile.n + column_of(j);
    if (n >= p.n) continue;
    const float bias =
        tile.group < 0 ? 0.f : read_float_or(p.epilogue.bias, int64_t{tile.group} * p.n + n, 0.f);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = 8 * Block::warp() + i;
      if (row < tile.head || row >= tile.rows) continue;
      float* out = static_cast<float*>(p.out.data) + (tile.out_row + row) * p.out_row_stride +
                   n * p.out_n_stride;
      *out = sum[i][j] + bias + (p.epilogue.accumulates ? *out : -0.f);
    }
  }
}

__global__ void __launch_bounds__(kThreads, 1) gemm_fp32(const __grid_constant__ Params params) {
  __shared__ Stage stage;
  __shared__ Scheduler<kWidth> scheduler;
  __shared__ GemmTile next;
  if (threadIdx.x == 0) scheduler = {0, 0, blockIdx.x};
#pragma unroll 1
  while (true) {
    __syncthreads();
    if (Block::warp() == 0) scheduler.take(params, next);
    __syncthreads();
    const GemmTile tile = next;
    if (tile.rows == 0) return;
    float sum[8][8] = {};
    multiply(params.gemm, tile, stage, sum);
    write(params.gemm, tile, sum);
  }
}

GemmEstimate estimate(const GemmKernel& kernel, const GemmProblem& p, const GpuSpec& gpu) {
  GemmSchedule s{.tokens = kWidth, .cluster = 1, .n_blocks = ceil_div(p.n, kWeightRows)};
  s.clusters = std::min<int64_t>(gpu.sms, p.max_row_tiles(s.tokens) * s.n_blocks);
  // An SM does 128 products a clock, and the model's stages have 32 of k.
  return timed(kernel, p, GroupLoad(p), s, gpu, [](double width, double stages) {
    return 2000 + stages * 32 * kWeightRows * width / 128 * 1.5;
  });
}

const Register<GemmKernel> registered{
    {{"gemm_portable_dense_float32", Arch::kAny, kWidth, kWeightRows},
     DType::kFloat32,
     spec_of(DType::kFloat32),
     Producer::kElements,
     Consumers::kCooperative,
     false,
     false,
     8,
     0,
     0,
     0,
     estimate,
     [](const GemmKernel& kernel, const GemmProblem& p, const GemmSchedule& s, Plan& plan) {
       plan.add(kernel.name.c_str(), gemm_fp32, {s.clusters, kThreads}, {p, s.n_blocks});
     }}};

}  // namespace
}  // namespace gmg::portable
