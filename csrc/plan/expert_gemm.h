// Kernel choice and scheduling for the expert GEMM.
#pragma once

#include "core/expert_gemm.h"
#include "plan/weights.h"
#include "schedule/expert_schedule.h"

namespace gmg {

// What the host knows of the rows, whose true counts stay on the device.
struct RowLoad {
  // `rows` in all, of which one expert can have `most_rows`, unless a token names it twice.
  RowLoad(int64_t rows, int experts, int most_rows);

  int64_t rows;
  int experts;
  // Estimates, for rows that fall on experts at random.
  double busy_experts;
  int likely_most;

  // No routing makes more groups of up to `group_rows` rows.
  int64_t most_groups(int group_rows) const;
};

const ExpertKernel& select_expert_kernel(const ExpertGemm& gemm, const RowLoad& load,
                                         const Gpu& gpu);

// `groups` is the most that there can be, each of up to `group_rows` rows.
ExpertSchedule schedule_expert_gemm(const ExpertKernel& kernel, const ExpertGemm& gemm,
                                    const RowLoad& load, int group_rows, int groups,
                                    const Gpu& gpu);

// For an expert GEMM on its own, with at least one row and one column.
RowLoad load_of(const ExpertGemm& gemm);
double few_row_microseconds(const ExpertKernel& kernel, const ExpertGemm& gemm, const Gpu& gpu);
void run_few_rows(const ExpertGemm& gemm, const Stream& stream);

}  // namespace gmg
