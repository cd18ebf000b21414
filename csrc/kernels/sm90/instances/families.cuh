// The ways in which Hopper's GEMM is put together. `T` is x's type, and `F` the format of w.
#pragma once

#include "kernels/shared/formats/dense.cuh"
#include "kernels/shared/formats/fp8.cuh"
#include "kernels/sm90/gemm/epilogue_deferred.cuh"
#include "kernels/sm90/gemm/epilogue_fp8.cuh"
#include "kernels/sm90/gemm/epilogue_linear.cuh"
#include "kernels/sm90/gemm/epilogue_one_box.cuh"
#include "kernels/sm90/gemm/epilogue_transposed.cuh"
#include "kernels/sm90/gemm/kernel.cuh"
#include "kernels/sm90/gemm/mainloop_dense.cuh"
#include "kernels/sm90/gemm/mainloop_dequant.cuh"
#include "kernels/sm90/gemm/mainloop_fp8_block.cuh"
#include "kernels/sm90/gemm/mainloop_fp8_gather.cuh"
#include "kernels/sm90/gemm/mainloop_fp8_runs.cuh"
#include "kernels/sm90/gemm/mainloop_narrow.cuh"
#include "kernels/sm90/gemm/mainloop_transposed.cuh"
#include "kernels/sm90/gemm/mainloop_w4a8.cuh"
#include "kernels/sm90/gemm/producer_convert.cuh"
#include "kernels/sm90/gemm/producer_gather.cuh"
#include "kernels/sm90/gemm/producer_gather_k.cuh"
#include "kernels/sm90/gemm/producer_runs.cuh"
#include "kernels/sm90/gemm/producer_transposed.cuh"
#include "kernels/sm90/gemm/scheduler_dependent.cuh"

namespace gmg::sm90::gemm {

using enum Consumers;
using Bf16 = __nv_bfloat16;
using E4m3 = __nv_fp8_e4m3;

template <class T, class F, int Tokens, Consumers C>
using Plain = Gemm<TileShape<T, F, Tokens, 128, C>, TmaProducer, DenseMainloop, LinearEpilogue>;
// These two also serve as the down projection of a layer with FP8 activations.
using Promoting = Gemm<TileShape<E4m3, Fp8, 192, 128, kCooperative, true>, TmaProducer,
                       DenseMainloop, LinearEpilogue, DependentScheduler>;
using BlockScaled = Gemm<TileShape<E4m3, Fp8, 192, 128, kUnswapped, true>, TmaProducer,
                         Fp8BlockMainloop, DeferredEpilogue, DependentScheduler>;
// For unaligned operands, and for quantised weights by an x that is not K-permuted.
template <class T, class F, int Tokens, bool Promotes = false>
using Converting = Gemm<TileShape<T, F, Tokens, 128, kCooperative, Promotes>, ConvertProducer,
                        DenseMainloop, LinearEpilogue>;

// A layer's GEMMs.
template <class T>
using Fused = Gemm<TileShape<T, Dense, 160, 256, kCooperative>, GatherProducer, DenseMainloop,
                   TrainingEpilogue, DependentScheduler>;
template <class T, class F, int Tokens>
using FusedDequant = Gemm<TileShape<T, F, Tokens, 256, kCooperative>, GatherProducer,
                          DequantMainloop, FusedEpilogue, DependentScheduler>;
template <class T, class F>
using FusedNarrow = Gemm<TileShape<T, F, 64, 256, kQuartered>, GatherProducer, NarrowMainloop,
                         OneBoxEpilogue, DependentScheduler>;
template <class F>
using FusedW4a8 = Gemm<TileShape<E4m3, F, 160, 128, kCooperative>, GatherProducer, W4a8Mainloop,
                       OneBoxEpilogue, DependentScheduler>;
using FusedFp8 = Gemm<TileShape<E4m3, Fp8, 128, 256, kUnswapped>, GatherProducer, Fp8GatherMainloop,
                      Fp8Epilogue, DependentScheduler>;

// The backward pass's own.
template <class T, class F, int Tokens>
using Transposed = Gemm<TileShape<T, F, Tokens, 256, kCooperative>, TransposedProducer,
                        TransposedMainloop, TransposedEpilogue>;
using Fp8WeightGradient = Gemm<TileShape<E4m3, Fp8, 192, 128, kUnswapped, true>, RunProducer,
                               Fp8RunMainloop, DeferredEpilogue>;
template <class T>
using WeightGradient =
    Gemm<TileShape<T, Dense, 192, 128, kPingPong>, GatherKProducer, DenseMainloop, FusedEpilogue>;

}  // namespace gmg::sm90::gemm
