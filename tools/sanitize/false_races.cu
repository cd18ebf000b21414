// Three kernels without a race. racecheck reports one in the two where a lane arrives for its warp,
// as it does in ours: see docs/dev/checking.md.
//
//   nvcc -arch=sm_90a tools/sanitize/false_races.cu -o false_races
//   compute-sanitizer --tool racecheck ./false_races

#include <cstdint>
#include <cstdio>

__shared__ __align__(128) int words[128];
__shared__ uint64_t barriers[2];

__device__ uint32_t address(const void* place) { return __cvta_generic_to_shared(place); }

__device__ void set_up(int arrivals) {
  if (threadIdx.x < 2)
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address(barriers + threadIdx.x)),
                 "r"(arrivals));
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();
}

__device__ void arrive(int index) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address(barriers + index)) : "memory");
}

__device__ void wait(int index, int phase = 0) {
  asm volatile(
      "{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again;}" ::
          "r"(address(barriers + index)),
      "r"(phase)
      : "memory");
}

// A control: every lane arrives.
__global__ void all_lanes_arrive(int* out) {
  set_up(32);
  if (threadIdx.x < 32) words[threadIdx.x] = 1, arrive(0);
  if (threadIdx.x >= 32) wait(0), out[threadIdx.x] = words[threadIdx.x % 32];
}

__global__ void one_lane_arrives_after_writes(int* out) {
  set_up(1);
  if (threadIdx.x >= 32) return wait(0), void(out[threadIdx.x] = words[threadIdx.x % 32]);
  words[threadIdx.x] = 1;
  __syncwarp();
  if (threadIdx.x == 0) arrive(0);
}

// A ring of one stage, which a bulk copy fills twice.
__global__ void one_lane_arrives_after_reads(int* out) {
  set_up(1);
  for (int lap = 0; lap < 2; ++lap) {
    if (threadIdx.x == 32) {
      if (lap > 0) wait(1);
      asm volatile(
          "mbarrier.arrive.expect_tx.shared.b64 _, [%2], 128;"
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 128, "
          "[%2];" ::"r"(address(words)),
          "l"(out + 128), "r"(address(barriers))
          : "memory");
    } else if (threadIdx.x < 32) {
      wait(0, lap);
      out[32 * lap + threadIdx.x] = words[threadIdx.x];
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      __syncwarp();
      if (threadIdx.x == 0) arrive(1);
    }
  }
}

int main() {
  int* out;
  cudaMalloc(&out, 1024);
  cudaMemset(out, 0, 1024);
  for (auto kernel :
       {all_lanes_arrive, one_lane_arrives_after_writes, one_lane_arrives_after_reads})
    kernel<<<1, 64>>>(out);
  const cudaError_t status = cudaDeviceSynchronize();
  std::puts(cudaGetErrorString(status));
  return status != cudaSuccess;
}
