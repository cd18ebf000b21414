// A layer of a few tokens in one kernel: selection, gate and up, down, and the weighted sum.
//
// There is a block for each SM, and each token has its own blocks. A block takes a share of gate
// and up's tiles, and publishes their activations. It then takes the tiles of down that give its
// own output columns, in every slot, and sums the slots. The first of those weights are on their
// way while it waits for the activations.
//
// An atomic counter hands out the shares, and a block takes any that are left before it waits. So
// it only ever waits for blocks that are running.
//
// Nearly every instruction here is on the critical path. So while one warp selects, the others list
// the block's register tiles in a table, with all of each address but the expert.
#pragma once

#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/device/sentinel.cuh"
#include "kernels/shared/epilogue/activation.cuh"
#include "kernels/shared/epilogue/arithmetic.cuh"
#include "kernels/shared/formats/register_tile.cuh"
#include "kernels/shared/select.cuh"

namespace gmg {

template <class RegisterTile, class T>
struct SingleBlock {
  using Format = typename RegisterTile::Format;
  static constexpr int kThreads = kSingleThreads, kWarps = kThreads / 32,
                       kXChunks = kRegisterBytes / Format::kBits;
  static constexpr int kXPitch = single_memory::x_pitch(Format::kBits),
                       kSumsPitch = single_memory::kSumsPitch;

  // Register tiles in flight for each warp. FP4's code is long, and a second copy costs more than
  // it hides.
  static constexpr int kDepth = Format::kBits == 4 ? 1 : 2;

  struct Header {
    int expert[kMaxTopK], id[kMaxTopK];  // local, and as selected
    bool has_scores;                     // of the selection
    float weight[kMaxTopK];
    int share, next_share;
  };
  static_assert(sizeof(Header) <= single_memory::kZeros);

  struct alignas(single_memory::kEntryBytes) Entry {
    uint32_t values, scales;  // within the expert
    uint32_t places;          // of its x and, in the high half, its sums; in 16 bytes
    uint32_t rest;            // bytes that exist; slot << 8; FP8's scale_bottom << 11
  };

  // A block's tiles in one GEMM.
  struct Tiles {
    const SkinnyGemm& p;
    const SingleGemm& cut;
    int begin, count;
    bool down;
  };
  struct Tile {
    int slot, first_row;
  };

  const SingleLayer& layer;
  uint8_t* memory;
  Header& header = *reinterpret_cast<Header*>(memory);
  const uint32_t base = __cvta_generic_to_shared(memory);
  const int top_k = layer.top_k.value, shares = layer.blocks.value;
  const uint32_t token = blockIdx.y, first_slot = token * top_k;

  __device__ __forceinline__ Tiles up_tiles(int share) const {
    const int all = top_k * layer.up_cut.tiles.value, begin = layer.blocks.divide(share * all);
    const int count = share < shares ? layer.blocks.divide((share + 1) * all) - begin : 0;
    return {layer.up, layer.up_cut, begin, count, false};
  }

  __device__ __forceinline__ Tiles down_tiles() const {
    const int begin = blockIdx.x * layer.down_span;
    return {layer.down, layer.down_cut, begin,
            top_k * min(layer.down_span, int(layer.down_cut.tiles.value) - begin), true};
  }

  // Gate and up's tiles count within slots, and down's slots within tiles.
  __device__ __forceinline__ Tile tile_at(const Tiles& tiles, int index) const {
    if (tiles.down) {
      const int tile = layer.top_k.divide(index);
      return {index - tile * top_k, (tiles.begin + tile) * kRegisterRows};
    }
    const int slot = tiles.cut.tiles.divide(tiles.begin + index);
    return {slot, int(tiles.begin + index - slot * tiles.cut.tiles.value) * tiles.cut.tile_step};
  }

  __device__ __forceinline__ void list_register_tiles(const Tiles& tiles, int thread,
                                                      int threads) const {
    const SingleGemm& cut = tiles.cut;
    const Operand& w = tiles.p.weights;
#pragma unroll 1
    for (int i = thread; i < tiles.count * int(cut.register_tiles.value); i += threads) {
      const uint32_t index = cut.register_tiles.divide(i),
                     register_tile = i - index * cut.register_tiles.value;
      const auto [slot, row] = tile_at(tiles, index);
      const auto scale_row = [&](uint32_t row) {
        return Format::kBlockScales ? w.block_row(row) : row;
      };
      const uint32_t x =
          cut.x + (tiles.down * slot * cut.register_tiles.value + register_tile) * kXPitch;
      const uint32_t sums = layer.sums + (register_tile * cut.max_tiles + index) * kSumsPitch;
      Entry entry{row * uint32_t(w.row_stride) + register_tile * kRegisterBytes,
                  scale_row(row) * cut.scale_row_bytes + register_tile * RegisterTile::kScaleStep,
                  x / 16 | sums / 16 << 16,
                  min(cut.row_bytes - register_tile * kRegisterBytes, kRegisterBytes) | slot << 8};
      if constexpr (Format::kBlockScales)
        entry.rest |= (scale_row(row + cut.bottom) - scale_row(row)) * cut.scale_row_bytes << 11;
      store_shared(base + cut.table + i * sizeof(Entry), entry);
    }
  }

  // By whole warps. `read(row, k)` gives eight values of x.
  template <class Read>
  __device__ __forceinline__ void stage_x(const Tiles& tiles, int rows, int thread, int threads,
                                          Read read) const {
    const SingleGemm& cut = tiles.cut;
#pragma unroll 1
    for (uint32_t i = thread; i < rows * cut.register_tiles.value * kXChunks; i += threads) {
      const uint32_t row = tiles.down ? cut.register_tiles.divide(i / kXChunks) : 0,
                     k = 8 * (i - row * cut.register_tiles.value * kXChunks);
      const uint4 chunk = k < tiles.p.weights.k ? read(row, k) : uint4{};
      RegisterTile::template stage_x<T>(base + cut.x + i / kXChunks * kXPitch + i % kXChunks * 16,
                                        chunk);
    }
  }

  // The warps take the register tiles in turn, `Depth` at a time.
  template <int Depth>
  struct Held {
    RegisterTile register_tile[Depth];
    uint32_t places[Depth];
  };

  template <int Depth>
  __device__ __forceinline__ void request(const Tiles& tiles, int first, Held<Depth>& held) const {
    const SingleGemm& cut = tiles.cut;
    const Operand& w = tiles.p.weights;
    const uint32_t row = lane_id() / 4 * cut.lane_step, c = lane_id() % 4;
#pragma unroll
    for (int d = 0; d < Depth; ++d) {
      const int i = first + d * kWarps;
      Entry entry{};
      if (i < tiles.count * int(cut.register_tiles.value))
        entry = load_shared<Entry>(base + cut.table + i * sizeof(Entry));
      const uint32_t expert = header.expert[entry.rest >> 8 & 31];
      RegisterSource from{w.data + uint64_t{expert} * uint32_t(w.group_stride) +
                              (entry.values + row * uint32_t(w.row_stride) + 16 * c),
                          w.scale + uint64_t{expert} * cut.scale_bytes + entry.scales,
                          cut.bottom * uint32_t(w.row_stride), entry.rest >> 13 << 2,
                          w.scale != nullptr};
      if constexpr (RegisterTile::kLaneScale > 0) {
        from.scales += row * cut.scale_row_bytes + c * RegisterTile::kLaneScale,
            from.scale_bottom = cut.bottom * cut.scale_row_bytes;
      }
      held.register_tile[d].load(from, int(expert) < 0 ? 0 : entry.rest & 0xFF);
      held.places[d] = entry.places;
    }
  }

  template <int Depth>
  __device__ __forceinline__ void multiply(const Tiles& tiles, int first, Held<Depth>& held) const {
    const int end = tiles.count * tiles.cut.register_tiles.value;
    if (first >= end) return;
#pragma unroll 1
    while (true) {
#pragma unroll
      for (int d = 0; d < Depth; ++d) {
        if (d > 0 && first + d * kWarps >= end) continue;
        const float sum = held.register_tile[d].template multiply<T>(
            base + (held.places[d] & 0xFFFF) * 16, base + single_memory::kZeros);
        if (lane_id() % 4 < 2)
          store_shared(base + (held.places[d] >> 16) * 16 + lane_id() % 2 * 32 + lane_id() / 4 * 4,
                       sum);
      }
      first += Depth * kWarps;
      if (first >= end) return;
      request(tiles, first, held);
    }
  }

  // Each thread finishes one row of one tile. In the down projection a row's slots are adjacent
  // lanes, and there may be several rounds.
  struct Output {
    int index, tile_row, slot, row;
    bool exists;
  };

  __device__ __forceinline__ Output output(const Tiles& tiles, uint32_t thread) const {
    const SingleGemm& cut = tiles.cut;
    if (tiles.down) {
      const int slot = thread & ((1 << layer.log_places) - 1), row = thread >> layer.log_places;
      const int index = row / kRegisterRows * top_k + slot;
      return {index, row % kRegisterRows, slot, tiles.begin * kRegisterRows + row,
              slot < top_k && index < tiles.count};
    }
    const int index = thread / kRegisterRows, r = thread % kRegisterRows;
    const Tile tile = tile_at(tiles, index);
    return {index, r, tile.slot, tile.first_row + r % 8 * cut.lane_step + r / 8 * cut.bottom,
            index < tiles.count};
  }

  __device__ Affine& affine(const Tiles& tiles, uint32_t thread) const {
    return reinterpret_cast<Affine*>(memory +
                                     single_memory::kAffine)[tiles.down * kThreads + thread];
  }

  __device__ __forceinline__ Affine read_affine(const Tiles& tiles,
                                                uint32_t thread = threadIdx.x) const {
    const Operand& w = tiles.p.weights;
    const Output out = output(tiles, thread);
    if (!out.exists || header.expert[out.slot] < 0) return {};
    const int64_t expert = header.expert[out.slot];

    return {w.row_scale ? *w.scale_of_row(expert, out.row) : 1.f,
            read_float_or(tiles.p.bias, expert * w.rows + out.row, 0.f)};
  }

  __device__ __forceinline__ float result(const Tiles& tiles, const Output& out, uint32_t thread,
                                          float factor) const {
    uint32_t at = base + layer.sums + out.index * kSumsPitch + 4 * out.tile_row;
    float sum = 0.f;
#pragma unroll 1
    for (int left = tiles.cut.register_tiles.value; left > 0; left -= 8) {
      float part[8];
#pragma unroll
      for (int i = 0; i < 8; ++i, at += tiles.cut.max_tiles * kSumsPitch)
        part[i] = i < left ? load_shared<float>(at) : 0.f;
      sum +=
          ((part[0] + part[1]) + (part[2] + part[3])) + ((part[4] + part[5]) + (part[6] + part[7]));
    }
    return affine(tiles, thread)(sum, factor);
  }

  __device__ __forceinline__ void publish_activations(const Tiles& tiles) const {
    const SkinnyGemm& p = layer.up;
    if (threadIdx.x / 32 * 2 >= tiles.count) return;
    const Output out = output(tiles, threadIdx.x);
    const float own = out.exists ? result(tiles, out, threadIdx.x,
                                          p.weight_on_input ? header.weight[out.slot] : 1.f)
                                 : 0.f;
    const T value = activate(p.activation, own, __shfl_down_sync(~0u, own, 8));
    if (out.exists && (out.tile_row < 8 || !p.activation.gated())) {
      publish(static_cast<T*>(p.out.data) + (first_slot + out.slot) * p.out_stride +
                  (out.row >> p.activation.interleaved),
              value);
    }
  }

  __device__ __forceinline__ void write_result(const Tiles& tiles, uint32_t thread) const {
    const Output out = output(tiles, thread);
    float total = 0.f;
    if (out.exists && header.expert[out.slot] >= 0)
      total = result(tiles, out, thread, 1.f) *
              (layer.down.weight_on_input ? 1.f : header.weight[out.slot]);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      if (distance < top_k) total += __shfl_xor_sync(~0u, total, distance);
    }
    if (out.exists && out.slot == 0)
      static_cast<T*>(layer.down.layer_out.data)[token * layer.down.weights.rows + out.row] = total;
  }

  // By the first warp. The weights can wait until the first register tiles have been requested.
  __device__ __forceinline__ void choose_experts() const {
    const SlotSource& slots = layer.up.slots;
    const int lane = threadIdx.x;
    int64_t id = -1;
    if (slots.logits) {
      const Ranking ranking =
          rank_experts(slots.rule, {const_cast<float*>(slots.logits), DType::kFloat32}, token,
                       memory + layer.selection);
      id = header.id[lane] = ranking.expert;
      if (lane == 0) header.has_scores = ranking.has_scores;
    } else if (lane < top_k) {
      id = read_integer(slots.ids, first_slot + lane);
    }
    header.expert[lane] = local_expert(slots, id);
  }

  __device__ __forceinline__ void weigh_experts() const {
    const SlotSource& slots = layer.up.slots;
    const int lane = threadIdx.x;
    header.weight[lane] = slots.logits ? weight_of(slots.rule, {header.id[lane], header.has_scores},
                                                   memory + layer.selection)
                          : lane < top_k ? read_float(slots.weights, first_slot + lane)
                                         : 0.f;
  }

  __device__ int take_number() const { return atomicAdd(layer.share_counters + token, 1) + 1; }

  __device__ __forceinline__ void run() const {
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    const Tiles down = down_tiles();
    if (warp == 0) {
      grid_dependency_wait();
      choose_experts();
    } else if (warp < 4) {
      const int thread = threadIdx.x - 32;
      grid_dependency_wait();
      const int number = thread == 0 ? take_number() : 0;
      if (thread < 32) store_shared(base + single_memory::kZeros + 16 * thread, uint4{});
      if (thread == 0) header.share = number;
      __barrier_sync_count(1, 96);
      list_register_tiles(up_tiles(header.share), thread, 96);
    } else if (warp % 4 > 0) {  // the selecting warp has its scheduler to itself
      const int thread = threadIdx.x - 128 - warp / 4 * 32, threads = (kWarps / 4 - 1) * 96;
      stage_x(up_tiles(0), 1, thread, threads, [&](int, int k) {
        return load<uint4>(layer.up.x + 2 * (token * layer.up.weights.k + k));
      });
      list_register_tiles(down, threads - 1 - thread, threads);
    }
    __syncthreads();
    launch_dependents();

    Held<2 * kDepth> held;
#pragma unroll 1
    for (bool first = true;; first = false) {
      const Tiles up = up_tiles(header.share);
      Held<kDepth> up_held;
      request(up, warp, up_held);
      int taken = 0;
      if (threadIdx.x == kThreads - 1) taken = __ldcg(layer.share_counters + token);
      if (warp == 0 && first) weigh_experts();
      const Affine up_affine = read_affine(up), down_affine = read_affine(down);
      affine(up, threadIdx.x) = up_affine, affine(down, threadIdx.x) = down_affine;
#pragma unroll 1
      for (uint32_t later = threadIdx.x + kThreads; later < layer.down_outputs; later += kThreads)
        affine(down, later) = read_affine(down, later);
      if (threadIdx.x == kThreads - 1)
        header.next_share = taken + 1 < shares ? take_number() : shares;
      multiply(up, warp, up_held);
      request(down, kWarps - 1 - warp, held);
      __syncthreads();
      publish_activations(up);
      const int share = header.next_share;
      if (share >= shares) break;
      __syncthreads();
      if (threadIdx.x == 0) header.share = share;
      list_register_tiles(up_tiles(share), threadIdx.x, kThreads);
      __syncthreads();
    }
    if (down.count <= 0) return;
    stage_x(down, top_k, threadIdx.x, kThreads, [&](int slot, int k) {
      return header.expert[slot] < 0
                 ? uint4{}
                 : await_published(layer.down.x +
                                   2 * ((first_slot + slot) * layer.up.out_stride + k));
    });
    __syncthreads();
    multiply(down, kWarps - 1 - warp, held);
    __syncthreads();
#pragma unroll 1
    for (uint32_t thread = threadIdx.x; thread < layer.down_outputs; thread += kThreads)
      write_result(down, thread);
  }
};

template <class RegisterTile, class T>
__global__ void __launch_bounds__(kSingleThreads, 1)
    single_kernel(const __grid_constant__ SingleLayer layer) {
  extern __shared__ __align__(128) uint8_t memory[];
  SingleBlock<RegisterTile, T>{layer, memory}.run();
}

// A format's kernels: both activation types.
template <class RegisterTile>
struct RegisterSingle {
  RegisterSingle() { list<__nv_bfloat16>(), list<__half>(); }

  template <class T>
  static void add(const SingleKernel& kernel, const SingleLayer& layer, Plan& plan) {
    plan.add(kernel.name.c_str(), single_kernel<RegisterTile, T>,
             {.blocks = {layer.blocks.value, layer.up.slots.tokens},
              .threads = kSingleThreads,
              .shared_bytes = layer.shared_bytes,
              .pdl = true},
             layer);
  }

  template <class T>
  static void list() {
    const QuantSpec& spec = RegisterTile::Format::kSpec;
    Register<SingleKernel>{{{kernel_name("single", spec.name, kDTypeOf<T>), Arch::kAny,
                             counter::kTiles, kRegisterRows},
                            kDTypeOf<T>,
                            spec,
                            add<T>}};
  }
};

}  // namespace gmg
