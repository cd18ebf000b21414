// A layer of a few tokens in one kernel: selection, gate and up, down, and the weighted sum.
//
// There is a block for each SM, and each token has its own blocks. A block takes a share of gate
// and up's tiles, and publishes their activations. It then takes the tiles of down that give its
// own output columns, in every slot, and sums the slots. The first of those weights are on their
// way while it waits for the activations.
//
// Each block also has its share of a shared expert's tiles, which are in L2 by then.
//
// An atomic counter hands out the shares, and a block takes any that are left before it waits. So
// it only ever waits for blocks that are running.
//
// Nearly every instruction here is on the critical path. So while one warp selects, the others list
// the block's register tiles in a table, with all of each address but the expert.
#pragma once

#include "kernels/shared/device/pdl.cuh"
#include "kernels/shared/device/prefetch.cuh"
#include "kernels/shared/device/sentinel.cuh"
#include "kernels/shared/epilogue/activation.cuh"
#include "kernels/shared/epilogue/arithmetic.cuh"
#include "kernels/shared/formats/register_tile.cuh"
#include "kernels/shared/input.cuh"
#include "kernels/shared/select.cuh"

namespace gmg {

// With `Shared`, the layer has a shared expert: among these slots, or in the result so far.
template <class RegisterTile, class T, bool Shared>
struct SingleBlock {
  using Format = typename RegisterTile::Format;
  static constexpr int kThreads = kSingleThreads, kWarps = kThreads / 32,
                       kXChunks = kRegisterBytes / Format::kBits;
  static constexpr int kXPitch = single_memory::x_pitch(Format::kBits),
                       kSumsPitch = single_memory::kSumsPitch;

  // Register tiles in flight for each warp. FP4's code is long, and a second copy costs more than
  // it hides.
  static constexpr int kDepth = Format::kBits == 4 ? 1 : 2,
                       kDownDepth = 2 * kDepth + (Shared && kDepth > 1);

  static constexpr int kStagers = (kWarps / 4 - 1) * 96;  // the threads that stage x

  struct Header {
    int expert[kMaxTopK], id[kMaxTopK];  // local, and as selected
    bool has_scores;                     // of the selection
    float weight[kMaxTopK], gate, gate_parts[kStagers / 32];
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
    // In gate and up, so many come from routed experts, and the others from the shared one.
    int routed, shared_begin;
  };
  struct Tile {
    int slot, first_row;
  };

  const SingleLayer& layer;
  uint8_t* memory;
  Header& header = *reinterpret_cast<Header*>(memory);
  const uint32_t base = __cvta_generic_to_shared(memory);
  const int places = layer.places.value, top_k = Shared ? layer.up.slots.rule.top_k : places,
            shares = layer.blocks.value;
  // The activations lie in the order of tokens and their places.
  const uint32_t token = blockIdx.y, first_slot = token * top_k, first_row = token * places;

  __device__ __forceinline__ Tiles up_tiles(int share) const {
    const auto start = [&](int all) -> int { return layer.blocks.divide(share * all); };
    const auto count = [&](int all) -> int {
      return share < shares ? layer.blocks.divide((share + 1) * all) - start(all) : 0;
    };
    const int routed = count(layer.routed_tiles), shared = Shared ? layer.shared_tiles : 0;
    return {layer.up,
            layer.up_cut,
            start(layer.routed_tiles),
            routed + (Shared ? count(shared) : 0),
            false,
            routed,
            start(shared)};
  }

  __device__ __forceinline__ Tiles down_tiles() const {
    const int begin = blockIdx.x * layer.down_span;
    return {layer.down, layer.down_cut, begin,
            places * min(layer.down_span, int(layer.down_cut.tiles.value) - begin), true};
  }

  // Gate and up's tiles count within slots, and down's slots within tiles.
  __device__ __forceinline__ Tile tile_at(const Tiles& tiles, int index) const {
    if (tiles.down) {
      const int tile = layer.places.divide(index);
      return {index - tile * places, (tiles.begin + tile) * kRegisterRows};
    }
    const int number = !Shared || index < tiles.routed
                           ? tiles.begin + index
                           : layer.routed_tiles + tiles.shared_begin + index - tiles.routed;
    const int slot = tiles.cut.tiles.divide(number);
    return {slot, int(number - slot * tiles.cut.tiles.value) * tiles.cut.tile_step};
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
                  scale_row(row) * cut.scale_row_bytes +
                      Format::scale_byte(w.scale_groups, register_tile * (8 * kXChunks)),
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
#pragma unroll 1
    for (uint32_t i = thread; i < chunks_of(tiles, rows); i += threads)
      stage_chunk(tiles, i, read_chunk(tiles, i, read));
  }

  __device__ static uint32_t chunks_of(const Tiles& tiles, int rows) {
    return rows * tiles.cut.register_tiles.value * kXChunks;
  }

  template <class Read>
  __device__ __forceinline__ static uint4 read_chunk(const Tiles& tiles, uint32_t i, Read read) {
    const uint32_t row = tiles.down ? tiles.cut.register_tiles.divide(i / kXChunks) : 0,
                   k = 8 * (i - chunks_of(tiles, row));
    return k < tiles.p.weights.k ? read(row, k) : uint4{};
  }

  __device__ __forceinline__ void stage_chunk(const Tiles& tiles, uint32_t i, uint4 chunk) const {
    RegisterTile::template stage_x<T>(
        base + tiles.cut.x + i / kXChunks * kXPitch + i % kXChunks * 16, chunk);
  }

  // A shared slot often gives some threads a second chunk, so they then poll for two at a time.
  __device__ __forceinline__ void stage_activations(const Tiles& down) const {
    const auto reading = [&](auto read) {
      return [=, this](int slot, int k) {
        return header.expert[slot] < 0
                   ? uint4{}
                   : read(layer.down.x + 2 * ((first_row + slot) * layer.up.out_stride + k));
      };
    };
    if (!Shared)
      return stage_x(down, places, threadIdx.x, kThreads,
                     reading([](const void* from) { return await_published(from); }));
    const auto peeking = reading([](const void* from) { return peek(from); });
#pragma unroll 1
    for (uint32_t i = threadIdx.x, end = chunks_of(down, places); i < end; i += 2 * kThreads) {
      uint4 first, second{};
      do {
        first = read_chunk(down, i, peeking);
        if (i + kThreads < end) second = read_chunk(down, i + kThreads, peeking);
      } while (has_sentinel(first) | has_sentinel(second));
#pragma unroll 1
      for (uint32_t own = i; own < min(end, i + 2 * kThreads); own += kThreads, first = second)
        stage_chunk(down, own, first);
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
      const int group = header.expert[entry.rest >> 8 & 31];
      const uint32_t expert = Shared ? w.index_of(group) : group;
      RegisterSource from{(Shared ? w.data_for(group) : w.data) +
                              uint64_t{expert} * uint32_t(w.group_stride) +
                              (entry.values + row * uint32_t(w.row_stride) + 16 * c),
                          (Shared ? w.scale_for(group) : w.scale) +
                              uint64_t{expert} * cut.scale_bytes + entry.scales,
                          cut.bottom * uint32_t(w.row_stride),
                          entry.rest >> 13 << 2,
                          w.scale != nullptr,
                          w.scale_groups};
      if constexpr (Format::kGroupK > 0) {
        from.scales += row * cut.scale_row_bytes + Format::scale_byte(w.scale_groups, 32 * c),
            from.scale_bottom = cut.bottom * cut.scale_row_bytes;
      }
      held.register_tile[d].load(from, group < 0 ? 0 : entry.rest & 0xFF);
      held.places[d] = entry.places;
    }
  }

  template <int Depth>
  __device__ __forceinline__ void multiply(const Tiles& tiles, int first, Held<Depth>& held) const {
    const int end = tiles.count * tiles.cut.register_tiles.value;
    if (first >= end) return;
#pragma unroll 1
    while (true) {
      // With a shared expert, a few warps have one more of down's tiles. Code that only they ran
      // would come from memory, at the worst time, so FP4's tiles move up to one copy of it.
      constexpr bool kRolled = Shared && Format::kBits == 4 && Depth > 1;
#pragma unroll(kRolled ? 1 : Depth)
      for (int d = 0; d < Depth; ++d) {
        if (d > 0 && first + d * kWarps >= end) continue;
        const uint32_t places = held.places[kRolled ? 0 : d];
        const float sum = held.register_tile[kRolled ? 0 : d].template multiply<T>(
            base + (places & 0xFFFF) * 16, base + single_memory::kZeros,
            tiles.p.weights.scale_groups);
        if (lane_id() % 4 < 2)
          store_shared(base + (places >> 16) * 16 + lane_id() % 2 * 32 + lane_id() / 4 * 4, sum);
#pragma unroll
        for (int i = 1; kRolled && i < Depth; ++i)
          held.register_tile[i - 1] = held.register_tile[i], held.places[i - 1] = held.places[i];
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
      const int index = row / kRegisterRows * places + slot;
      return {index, row % kRegisterRows, slot, tiles.begin * kRegisterRows + row,
              slot < places && index < tiles.count};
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
    __builtin_assume(Shared || !w.is_appended(expert));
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
      publish(static_cast<T*>(p.out.data) + (first_row + out.slot) * p.out_stride +
                  (out.row >> p.activation.interleaved),
              value);
    }
  }

  __device__ __forceinline__ void write_result(const Tiles& tiles, uint32_t thread) const {
    const Output out = output(tiles, thread);
    float total = 0.f;
    if (out.exists && header.expert[out.slot] >= 0)
      total = result(tiles, out, thread, 1.f) * (Shared && out.slot == top_k ? header.gate
                                                 : layer.down.weight_on_input
                                                     ? 1.f
                                                     : header.weight[out.slot]);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      if (distance < places) total += __shfl_xor_sync(~0u, total, distance);
    }
    if (!out.exists || out.slot > 0) return;
    T& to = static_cast<T*>(layer.down.layer_out.data)[token * layer.down.weights.rows + out.row];
    if (Shared && layer.down.accumulates) total += float(to);
    to = total;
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
    header.expert[lane] = !Shared || lane < top_k ? local_expert(slots, id) : slots.local_experts;
  }

  __device__ __forceinline__ void weigh_experts() const {
    const SlotSource& slots = layer.up.slots;
    const int lane = threadIdx.x;
    const float weight = slots.logits ? weight_of(slots.rule, {header.id[lane], header.has_scores},
                                                  memory + layer.selection)
                         : lane < top_k ? read_float(slots.weights, first_slot + lane)
                                        : 0.f;
    header.weight[lane] = !Shared || lane < top_k ? weight : 1.f;
  }

  // By one warp, a lane for each tile of gate and up or each slot of down. Scale groups are few
  // beside their values, so they can all come early without holding those up.
  __device__ __forceinline__ void prefetch_scales(const Tiles& tiles) const {
    if (int(lane_id()) >= (tiles.down ? min(places, tiles.count) : tiles.count)) return;
    const auto [slot, row] = tile_at(tiles, lane_id());
    if (header.expert[slot] < 0) return;
    const uint32_t pitch = tiles.cut.scale_row_bytes;
    const uint8_t* from = tiles.p.weights.scale_bytes_of(header.expert[slot]) + row * pitch;
    if (tiles.down)
      return prefetch_bytes(from, layer.places.divide(tiles.count) * kRegisterRows * pitch);
    prefetch_bytes(from, 8 * pitch),
        prefetch_bytes(from + max(tiles.cut.bottom, 8) * pitch, 8 * pitch);
  }

  // By the stagers, while the router runs.
  __device__ __forceinline__ void multiply_by_gate(int thread) const {
    const int k = layer.up.weights.k;
    const PlainRow<T, true> x{reinterpret_cast<const T*>(layer.up.x) + token * k};
    const float sum = warp_sum(times_gate<T, true, kStagers, 1>(x, layer.up.slots.gate, k, thread));
    if (lane_id() == 0) header.gate_parts[thread / 32] = sum;
  }

  // By one thread.
  __device__ __forceinline__ void finish_gate() const {
    float sum = 0.f;
    if (layer.up.slots.gate.data) {
#pragma unroll
      for (float part : header.gate_parts) sum += part;
    }
    header.gate = layer.up.slots.gate.data ? sigmoid(sum) : 1.f;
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
      const int thread = threadIdx.x - 128 - warp / 4 * 32, threads = kStagers;
      if (Shared && layer.up.slots.gate.data) multiply_by_gate(thread);
      stage_x(up_tiles(0), 1, thread, threads, [&](int, int k) {
        return load<uint4>(layer.up.x + 2 * (token * layer.up.weights.k + k));
      });
      list_register_tiles(down, threads - 1 - thread, threads);
    } else if (Shared && warp < 12 && lane_id() == 0) {
      prefetch_appended((warp == 4 ? layer.up : layer.down).weights);
    }
    __syncthreads();
    launch_dependents();

    Held<kDownDepth> held;
#pragma unroll 1
    for (bool first = true;; first = false) {
      const Tiles up = up_tiles(header.share);
      Held<kDepth> up_held;
      request(up, warp, up_held);
      if constexpr (Format::kGroupK > 0) {
        if (warp == 8 && first) prefetch_scales(down);
        if (warp == 12) prefetch_scales(up);
        __syncwarp();
      }
      int taken = 0;
      if (threadIdx.x == kThreads - 1) taken = __ldcg(layer.share_counters + token);
      if (warp == 0 && first) weigh_experts();
      if (Shared && threadIdx.x == kThreads - 64 && first) finish_gate();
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
    stage_activations(down);
    __syncthreads();
    multiply(down, kWarps - 1 - warp, held);
    __syncthreads();
#pragma unroll 1
    for (uint32_t thread = threadIdx.x; thread < layer.down_outputs; thread += kThreads)
      write_result(down, thread);
  }
};

template <class RegisterTile, class T, bool Shared>
__global__ void __launch_bounds__(kSingleThreads, 1)
    single_kernel(const __grid_constant__ SingleLayer layer) {
  extern __shared__ __align__(128) uint8_t memory[];
  SingleBlock<RegisterTile, T, Shared>{layer, memory}.run();
}

// A format's kernels: both activation types.
template <class RegisterTile>
struct RegisterSingle {
  RegisterSingle() { list<__nv_bfloat16>(), list<__half>(); }

  template <class T>
  static void add(const SingleKernel& kernel, const SingleLayer& layer, Plan& plan) {
    const bool shared = layer.up.slots.shared || layer.down.accumulates;
    auto function =
        shared ? single_kernel<RegisterTile, T, true> : single_kernel<RegisterTile, T, false>;
    using Format = typename RegisterTile::Format;
    if constexpr (HasRaggedForm<Format>) {
      if (layer.up.has_ragged_rows() || layer.down.has_ragged_rows())
        function = single_kernel<typename RegisterTile::template For<typename Format::RaggedForm>,
                                 T, true>;
    }
    plan.add(kernel.name.c_str(), function,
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
