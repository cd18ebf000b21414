// One call of a raw operator, whether it came through PyTorch's dispatcher or directly from Python.
#pragma once

#include <bit>
#include <span>
#include <tuple>

#include "bindings/torch_abi.h"
#include "common/check.h"
#include "common/plan.h"

namespace gmg {

class Call;

struct Parameter {
  std::string name;
  enum Kind { kTensor, kInt, kFloat, kBool } kind;
  bool optional, written;

  // Only PyTorch's operators insist on it. A direct call allocates it, and `_plan_` and
  // `_validate_` do without.
  bool is_workspace() const { return !optional && name == "workspace"; }
};

struct Operator {
  std::vector<Parameter> parameters;
  void (*validate)(Call&);
  void (*plan)(Call&, Plan&);  // validates, and then plans
};

struct Argument {
  bool present = false;
  int64_t bits = 0;  // of a number or a bool
  Tensor tensor;
};

// What wrappers, tests, benchmarks and `explain` have set for this thread's calls.
struct ThreadSettings {
  std::string forced;
  bool forced_ran = false;
  bool wrapped = false;                    // see Policy
  std::vector<Plan>* explained = nullptr;  // receives the plans of `_plan_` operators
};
inline thread_local ThreadSettings settings;

// Makes a GPU PyTorch's current one, for as long as it lives.
class DeviceScope {
 public:
  explicit DeviceScope(Device device);
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope() { aoti_torch_delete_device_guard(guard_); }

 private:
  DeviceGuardOpaque* guard_ = nullptr;
};

class Call {
 public:
  static constexpr size_t kMaxArguments = 44;

  Call(const Operator& op, std::span<Argument> arguments, bool needs_workspace);

  // Launches on PyTorch's current stream. A call whose arguments, addresses included, are those of
  // a recent one takes that one's plan, which spares the checks, the planner and TMA's descriptors.
  void run(const DeviceScope&, bool wrapped);
  void validate_only() { op_.validate(*this); }
  void plan_only(bool explains);

  // Calls a validator with the arguments. Then come the checks that follow from the schema, and at
  // last any refusal of a layout.
  template <class Problem, class... Parameters>
  Problem validate(Problem (*validator)(Parameters...)) {
    next_ = arguments_.data();
    // Braces take the arguments from left to right.
    const Problem problem = std::apply(validator, std::tuple{take<std::decay_t<Parameters>>()...});
    check_written();
    if (!layout_refusal_.empty()) throw BadArgument(layout_refusal_);
    return problem;
  }

 private:
  // A struct with fields() stands for several arguments in a row.
  template <class T>
  T take() {
    T value{};
    if constexpr (requires { value.fields(); }) {
      std::apply([this](auto&... field) { ((field = take<std::decay_t<decltype(field)>>()), ...); },
                 value.fields());
    } else if constexpr (requires { value.has_value(); }) {
      next_->present ? void(value = take<typename T::value_type>()) : void(++next_);
    } else if constexpr (std::is_same_v<T, Tensor>) {
      value = next_++->tensor;
    } else {
      value =
          std::is_same_v<T, double> ? T(std::bit_cast<double>(next_++->bits)) : T(next_++->bits);
    }
    return value;
  }

  void check_written() const;
  void fill(Plan& plan);

  const Operator& op_;
  std::span<Argument> arguments_;
  const Argument* next_ = nullptr;
  Device device_;
  std::string layout_refusal_;
};

void check_torch(int32_t status, const char* action);

}  // namespace gmg
