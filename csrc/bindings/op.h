// Turns a validator and a launcher into a PyTorch operator.
//
// define_op<validate, run>("name", "(Tensor a, ...)") registers two operators of that schema:
//
//   name          on CUDA tensors, run(validate(arguments...), stream)
//   _check_name   on CPU tensors, validate(arguments...) alone; the CPU path calls it first
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "bindings/torch_abi.h"
#include "common/gpu_spec.h"
#include "common/plan.h"
#include "common/tensor.h"

namespace gmg {

// Reads the arguments of one call. A boxed function owns what is on its stack, so this releases
// every tensor handle at the end, also when a check throws.
class Call {
 public:
  Call(uint64_t* stack, const std::vector<std::string>& names) : stack_(stack), names_(names) {}
  Call(const Call&) = delete;
  ~Call();

  // A struct with fields() stands for several arguments in a row.
  template <class T>
  T next() {
    T value{};
    if constexpr (requires { value.fields(); }) {
      std::apply([this](auto&... field) { ((field = next<std::decay_t<decltype(field)>>()), ...); },
                 value.fields());
    } else {
      read(stack_[position_], value);
      ++position_;
    }
    return value;
  }

  // The one device of all tensors read so far; throws where they differ.
  Device device() const;

 private:
  static constexpr int kMaxTensors = 32;
  struct Held {
    AtenTensorOpaque* handle;
    const char* name;
    std::optional<Device> device;  // none for an undefined tensor
  };

  void read(uint64_t boxed, Tensor& value);
  void read(uint64_t boxed, int64_t& value);
  void read(uint64_t boxed, double& value);
  void read(uint64_t boxed, bool& value);

  template <class T>
  void read(uint64_t boxed, std::optional<T>& value) {
    const std::unique_ptr<uint64_t> inner(reinterpret_cast<uint64_t*>(boxed));
    if (inner) read(*inner, value.emplace());
  }

  uint64_t* stack_;
  const std::vector<std::string>& names_;
  int position_ = 0, tensors_ = 0;
  Held held_[kMaxTensors];
};

// While this lives, a device is current, and `stream()` is PyTorch's current stream on it.
class OnDevice {
 public:
  explicit OnDevice(int device);
  Stream stream() const;

 private:
  int device_;
  std::unique_ptr<DeviceGuardOpaque, decltype(&aoti_torch_delete_device_guard)> guard_;
};

namespace detail {

using Boxed = void (*)(uint64_t*, uint64_t, uint64_t);

std::vector<std::string> argument_names(const std::string& arguments);
void define(const std::string& name, const std::string& arguments, const char* key, Boxed kernel);

template <class Problem, class... Args>
Problem validate_call(Problem (*validate)(Args...), Call& call, Device& device) {
  // Braces read the arguments from left to right.
  const std::tuple<std::decay_t<Args>...> arguments{call.next<std::decay_t<Args>>()...};
  device = call.device();
  return std::apply(validate, arguments);
}

}  // namespace detail

template <auto Validate, auto Vector>
void define_op(const std::string& name, const std::string& arguments) {
  static const std::vector<std::string> names = detail::argument_names(arguments);
  detail::define(name, arguments, "CUDA", [](uint64_t* stack, uint64_t, uint64_t) {
    Call call(stack, names);
    Device device;
    const auto problem = detail::validate_call(Validate, call, device);
    const OnDevice scope(device.index);
    Vector(problem, scope.stream());
  });
  detail::define("_check_" + name, arguments, "CPU", [](uint64_t* stack, uint64_t, uint64_t) {
    Call call(stack, names);
    Device device;
    detail::validate_call(Validate, call, device);
  });
}

// Adds `_plan_name`, which on any device validates and leaves explain(problem, gpu) in `last_plan`.
template <auto Validate, auto Vector, auto Explain>
void define_explained_op(const std::string& name, const std::string& arguments) {
  define_op<Validate, Vector>(name, arguments);
  static const std::vector<std::string> names = detail::argument_names(arguments);
  detail::define("_plan_" + name, arguments, "CompositeExplicitAutograd",
                 [](uint64_t* stack, uint64_t, uint64_t) {
                   Call call(stack, names);
                   Device device;
                   const auto problem = detail::validate_call(Validate, call, device);
                   last_plan = Explain(problem, gpu_of(device));
                 });
}

// An operator that, on any device, only validates.
template <auto Validate>
void define_check(const std::string& name, const std::string& arguments) {
  static const std::vector<std::string> names = detail::argument_names(arguments);
  detail::define(name, arguments, "CompositeExplicitAutograd",
                 [](uint64_t* stack, uint64_t, uint64_t) {
                   Call call(stack, names);
                   Device device;
                   detail::validate_call(Validate, call, device);
                 });
}

// Defines every operator; called once, when the module is imported.
void define_ops();

}  // namespace gmg
