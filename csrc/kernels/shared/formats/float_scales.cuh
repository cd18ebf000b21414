// Scales in BF16, FP16 or FP32, perhaps with zero points, whose type and group size a kernel learns
// at run time from ScaleGroups.
//
// A format with such scales derives from FloatScales. Its `prepare` turns stored groups into what
// its `dequantize` takes.
#pragma once

#include "kernels/shared/formats/fragment.cuh"

namespace gmg {

struct FloatScales {
  // A group's bytes, with zeros after them.
  struct Stored {
    uint32_t first, second;
  };

  // Each load has a register of its own. Even one that is predicated off would wait for an earlier
  // load into the same register.
  struct Requested {
    uint32_t narrow, first, second;

    __device__ operator Stored() const { return {narrow | first, second}; }
  };

  // From global memory, far ahead of their use. Gives zeros unless `real`.
  __device__ __forceinline__ static Requested request(const ScaleGroups& groups,
                                                      const uint8_t* from, bool real) {
    return {load_ahead<uint16_t>(from, real && groups.log_bytes == 1),
            load_ahead<uint32_t>(from, real && groups.log_bytes > 1),
            load_ahead<uint32_t>(from + 4, real && groups.log_bytes > 2)};
  }

  // Copies every `step`-th aligned word, from the `first` on, of those that hold the groups of
  // `values` values of a row from k on. What lies past the row's end becomes zeros.
  __device__ __forceinline__ static void copy_groups(const Operand& w, uint32_t to,
                                                     const uint8_t* row, bool exists, uint32_t k,
                                                     int values, int first = 0, int step = 1) {
    const ScaleGroups& groups = w.scale_groups;
    const uint8_t* from = row + groups.byte(k);
    const int before = reinterpret_cast<uintptr_t>(from) % 4,
              available = exists ? groups.row_bytes - groups.byte(k) + before : 0;
#pragma unroll 1
    for (int i = 4 * first; i < groups.span(values); i += 4 * step) {
      // Where an expert's scales are whole words, so is a row's last word within the tensor.
      available > i&& w.rows % 2 == 0
          ? copy4_first(to + i, from - before + i, min(available - i, 4))
          : copy4_partial(to + i, from - before + i, available - i);
    }
  }

  // From shared memory, at `address(i)`.
  template <int Count, class Address>
  __device__ __forceinline__ static void read(const ScaleGroups& groups, Stored (&stored)[Count],
                                              Address address) {
    if (groups.log_bytes == 1) {
#pragma unroll
      for (int i = 0; i < Count; ++i) stored[i] = {load_shared<uint16_t>(address(i))};
      return;
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      stored[i] = {load_shared<uint32_t>(address(i)),
                   groups.log_bytes > 2 ? load_shared<uint32_t>(address(i) + 4) : 0};
    }
  }

  // The scale and the zero point.
  __device__ __forceinline__ static float2 values_of(const ScaleGroups& groups, Stored stored) {
    const float2 halves = __half22float2(bit_cast<__half2>(stored.first));
    const auto choose = [&](uint32_t selector, uint32_t wide, float half) {
      const uint32_t bits = groups.bfloat16 ? __byte_perm(stored.first, 0, selector) : wide;
      return groups.bfloat16 | groups.float32 ? __uint_as_float(bits) : half;
    };
    return {choose(0x1044, stored.first, halves.x), choose(0x3244, stored.second, halves.y)};
  }
};

// Four lanes have the same rows, so lane c reads the groups of the c-th of four chunks.
template <class T, std::derived_from<FloatScales> Format, int Rows>
struct GroupScales<T, Format, Rows> {
  PairOf<T> own[Rows];

  template <class Staged>
  __device__ __forceinline__ void read(const ScaleGroups& groups, Staged staged, int pair, bool) {
    if (pair % 2 > 0) return;
    FloatScales::Stored stored[Rows];
    Format::read(groups, stored, [&](int r) {
      return staged(r).address + staged(r).selector + groups.byte(64 * pair + Format::lane_k());
    });
    Format::template prepare<T>(groups, stored, own);
  }

  __device__ __forceinline__ e2m1::Pairs dequantize(int r, uint32_t codes, int chunk) const {
    return Format::dequantize(codes, __shfl_sync(~0u, own[r], chunk % 4, 4));
  }
};

template <class T, std::derived_from<FloatScales> Format, int Rows>
struct RunScales<T, Format, Rows> {
  PairOf<T> own[Rows] = {};

  template <class Address, class Beside>
  __device__ __forceinline__ void read(const ScaleGroups& groups, Address address, Beside beside) {
#pragma unroll
    for (int r = 0; r < Rows; ++r) beside(r);
    FloatScales::Stored stored[Rows];
    Format::read(groups, stored, address), Format::template prepare<T>(groups, stored, own);
  }
};

template <class T, std::derived_from<FloatScales> Format, int Rows>
struct PrefetchedScales<T, Format, Rows> : FloatScales {
  PairOf<T> own[Rows];

  __device__ __forceinline__ PrefetchedScales(const ScaleGroups& groups,
                                              const Requested (&requested)[Rows]) {
    Stored stored[Rows];
    PairOf<T> prepared[Rows];
#pragma unroll
    for (int r = 0; r < Rows; ++r) stored[r] = requested[r];
    Format::template prepare<T>(groups, stored, prepared);
#pragma unroll
    for (int r = 0; r < Rows; ++r) own[r] = prepared[r];
  }

  __device__ __forceinline__ PairOf<T> of(int r, int) const { return own[r]; }
};

}  // namespace gmg
