// Validation for the quantisers.
#pragma once

#include "common/check.h"
#include "kernels/fp8_training.h"
#include "kernels/quantize.h"

namespace gmg {

Nvfp4QuantizeProblem validate_quantize_nvfp4(const Tensor& x, const Tensor& packed,
                                             const Tensor& scales, const Tensor& global_scale,
                                             bool find_global_scale);

Fp8QuantizeProblem validate_quantize_fp8(const Tensor& x, std::optional<int64_t> block,
                                         const Tensor& data, const Tensor& scales, bool saturate);

Fp8QuantizeProblem validate_round_through_fp8(const Tensor& x, int64_t block, const Tensor& out);

BlockQuantize validate_quantize_blocks(const Tensor& weight, const Tensor& data,
                                       const Tensor& scales);

}  // namespace gmg
