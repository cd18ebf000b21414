// The few things that the host asks of the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include "core/gpu.h"

namespace gmg {

// Throws where `status` is an error; `action` completes "could not ...".
void check_cuda(cudaError_t status, const char* action);

// Makes the device's context current, which on a new thread nothing else has done, and returns its
// description. Refuses a GPU that this build has no code for.
const Gpu& activate_gpu(int device);

}  // namespace gmg
