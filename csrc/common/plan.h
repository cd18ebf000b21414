// What the cost model made of a problem, for `explain`.
#pragma once

#include <string>
#include <vector>

namespace gmg {

struct Candidate {
  std::string kernel;
  double microseconds;
  std::string detail;
};

struct Plan {
  std::string problem, gpu;
  std::vector<Candidate> candidates;  // best first
};

inline thread_local Plan last_plan;

}  // namespace gmg
