#include "kernels/shared/device/tma.h"

#include "common/check.h"
#include "kernels/shared/device/runtime.h"

namespace gmg {

CUtensorMap box_map(const ByteMatrices& source, int box_rows, int box_bytes, bool swizzles_64) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      driver_function("cuTensorMapEncodeTiled"));
  const cuuint64_t sizes[] = {cuuint64_t(source.row_bytes), cuuint64_t(source.rows),
                              cuuint64_t(source.count)};
  const cuuint64_t strides[] = {cuuint64_t(source.row_stride), cuuint64_t(source.matrix_stride)};
  const cuuint32_t box[] = {cuuint32_t(box_bytes), cuuint32_t(box_rows), 1}, steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status = encode(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<void*>(source.data), sizes, strides, box,
      steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      box_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B
      : swizzles_64    ? CU_TENSOR_MAP_SWIZZLE_64B
                       : CU_TENSOR_MAP_SWIZZLE_NONE,
      source.reads_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error(concat("grouped_moe_gemm could not describe a tensor to TMA: error ",
                                    static_cast<int>(status)));
  }
  return map;
}

}  // namespace gmg
