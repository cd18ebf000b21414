// The few things that the host asks of the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include "common/gpu_spec.h"

namespace gmg {

// Throws where `status` is an error; `action` completes "could not ...".
void check_cuda(cudaError_t status, const char* action);

// Found at run time, so that the module needs no libcuda and loads on machines without a GPU.
void* driver_function(const char* name);

// The id of the caller's context, which may be a green one. A new thread has none yet, and gets the
// device's primary context.
uint64_t current_context(int device);

}  // namespace gmg
