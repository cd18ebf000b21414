// What the host knows of the experts' rows, whose true counts stay on the device.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace gmg {

struct RowLoad {
  int64_t rows;
  int experts;
  // Estimates, for rows that fall on experts at random.
  double busy_experts;
  int likely_max;

  // `rows` in all, of which one expert can have `max_rows`, unless a token names it twice.
  RowLoad(int64_t rows, int experts, int max_rows) : rows(rows), experts(experts) {
    const double at_random = experts * -std::expm1(-double(rows) / std::max(experts, 1));
    const double at_least = std::min<double>(experts, double(rows) / std::max(max_rows, 1));
    busy_experts = std::max({at_random, at_least, 1.});
    likely_max = std::min<double>(max_rows, std::ceil(2 * rows / busy_experts + 3));
  }

  // No routing makes more groups of up to `group_rows` rows.
  int64_t max_groups(int group_rows) const {
    const int64_t busy = std::min<int64_t>(experts, rows);
    return busy + (rows - busy) / group_rows;
  }
};

}  // namespace gmg
