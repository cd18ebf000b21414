#include "bindings/call.h"

#include <memory>

#include "kernels/shared/device/runtime.h"

namespace gmg {
namespace {

// A plan, with all that it depends on.
struct Kept {
  std::vector<int64_t> key;
  Plan plan;
  void* workspace = nullptr;  // the one that it was made for, unless the call has its own
  int64_t workspace_bytes = 0;
};

// Enough for the layers of a large model. Each thread has its own, of a few KB each.
constexpr int kLogKeptPlans = 10;

// The caching allocator's memory, which later work on the stream may take again.
struct Workspace {
  std::unique_ptr<void, decltype(&aoti_torch_cuda_caching_allocator_raw_delete)> memory{
      nullptr, aoti_torch_cuda_caching_allocator_raw_delete};

  void* allocate(int64_t bytes) {
    void* data = nullptr;
    memory.reset();
    if (bytes > 0 && aoti_torch_cuda_caching_allocator_raw_alloc(bytes, &data) != 0)
      throw std::bad_alloc();
    return memory.reset(data), data;
  }
};

}  // namespace

void check_torch(int32_t status, const char* action) {
  if (status != 0) throw std::runtime_error(concat("grouped_moe_gemm could not ", action));
}

DeviceScope::DeviceScope(Device device) {
  check_torch(aoti_torch_create_device_guard(device.index, &guard_), "select the GPU");
}

Call::Call(const Operator& op, std::span<Argument> arguments, bool needs_workspace)
    : op_(op), arguments_(arguments), device_(arguments[0].tensor.device) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Parameter& parameter = op.parameters[i];
    if (parameter.kind != Parameter::kTensor) continue;
    Tensor& tensor = arguments[i].tensor;
    tensor.name = parameter.name.c_str(), tensor.layout_refusal = &layout_refusal_;
    if (arguments[i].present) {
      require(tensor.device == device_, tensor.name, "must be on the device of ",
              op.parameters[0].name, ", ", device_, "; got ", tensor.device);
    } else {
      require(parameter.optional || (!needs_workspace && parameter.is_workspace()), tensor.name,
              "must be a tensor; got None");
    }
  }
}

void Call::check_written() const {
  for (size_t i = arguments_.size(); i-- > 0;) {
    if (!op_.parameters[i].written || !arguments_[i].present) continue;
    require_distinct_elements(arguments_[i].tensor);
    for (const Argument& other : arguments_) {
      if (&other != &arguments_[i]) require_apart(arguments_[i].tensor, other.tensor);
    }
  }
}

void Call::fill(Plan& plan) {
  op_.plan(*this, plan);
  require(plan.forced_ran || !plan.forced_refused, "forced kernel", settings.forced,
          " cannot run this problem");
  settings.forced_ran |= plan.forced_ran;
}

void Call::plan_only(bool explains) {
  explains &= settings.explained != nullptr;
  // Planners take null for absent, and no tensor lies this high.
  Plan plan{gpu_of(device_),
            {.forced = settings.forced, .dry = true, .explains = explains, .wrapped = explains},
            [](int64_t) { return reinterpret_cast<void*>(1ull << 62); }};
  fill(plan);
  if (explains) settings.explained->push_back(plan);
}

void Call::run(const DeviceScope&, bool wrapped) {
  void* handle = nullptr;
  check_torch(!aoti_torch_get_current_cuda_stream ||
                  aoti_torch_get_current_cuda_stream(device_.index, &handle),
              "find PyTorch's current CUDA stream");
  const GpuSpec& gpu = gpu_of(device_);
  const Stream stream{device_.index, current_context(device_.index), static_cast<CUstream>(handle)};

  thread_local std::vector<int64_t> words;
  thread_local std::vector<std::unique_ptr<Kept>> recent(1 << kLogKeptPlans);
  std::vector<int64_t>& key = words;
  key = {int64_t(&op_), int64_t(&gpu), int64_t(stream.context), wrapped};
  for (const auto& [present, bits, tensor] : arguments_) {
    key.push_back(present ? 1 + 2 * (tensor.dim() + (int64_t(tensor.dtype) << 32)) : 0);
    if (present) key.push_back(bits | int64_t(tensor.data));
    for (int axis = 0; axis < tensor.dim(); ++axis)
      key.push_back(tensor.sizes[axis]), key.push_back(tensor.strides[axis]);
  }
  uint64_t hash = 0;
  for (const int64_t word : key) hash = (std::rotl(hash, 23) ^ word) * 0x9E3779B97F4A7C15;
  std::unique_ptr<Kept>& kept = recent[hash >> (64 - kLogKeptPlans)];

  Workspace workspace;
  const bool forced = !settings.forced.empty();
  if (kept && kept->key == key && !forced &&
      workspace.allocate(kept->workspace_bytes) == kept->workspace)
    return gmg::run(kept->plan, stream);
  auto fresh =
      std::make_unique<Kept>(Kept{key, {gpu, {.forced = settings.forced, .wrapped = wrapped}}});
  fresh->plan.workspace = [&](int64_t bytes) {
    return fresh->workspace = workspace.allocate(fresh->workspace_bytes = bytes);
  };
  fill(fresh->plan);
  fresh->plan.workspace = nullptr;
  gmg::run(fresh->plan, stream);
  if (!forced) kept = std::move(fresh);
}

}  // namespace gmg
