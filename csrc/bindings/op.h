// Turns a validator and a planner into four PyTorch operators of one schema:
//
//   name          on CUDA tensors, validates, plans and launches
//   _check_name   validates and plans; the CPU path calls it first
//   _plan_name    the same on any device, where a layer's workspace may be None
//   _validate_name   the first half of that
#pragma once

#include <array>
#include <map>

#include "bindings/call.h"

namespace gmg {

inline std::map<std::string, Operator> operators;

enum class Mode { kRun, kCheck, kPlan, kValidate };
using Boxed = void (*)(uint64_t* stack, uint64_t inputs, uint64_t outputs);

void call_boxed(const Operator& op, uint64_t* stack, Mode mode);
void define(const std::string& name, const std::string& arguments,
            const std::array<Boxed, 4>& kernels);

template <auto Validate, auto Planner>
void define_op(const std::string& name, const std::string& arguments) {
  static Operator& op = operators[name];
  op.validate = [](Call& call) { call.validate(Validate); };
  op.plan = [](Call& call, Plan& plan) { Planner(call.validate(Validate), plan); };
  define(name, arguments,
         {[](uint64_t* stack, uint64_t, uint64_t) { call_boxed(op, stack, Mode::kRun); },
          [](uint64_t* stack, uint64_t, uint64_t) { call_boxed(op, stack, Mode::kCheck); },
          [](uint64_t* stack, uint64_t, uint64_t) { call_boxed(op, stack, Mode::kPlan); },
          [](uint64_t* stack, uint64_t, uint64_t) { call_boxed(op, stack, Mode::kValidate); }});
}

// Defines every operator; called once, when the module is imported.
void define_ops();

}  // namespace gmg
