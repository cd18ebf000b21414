// Kernel choice and scheduling for the skinny GEMM.
#pragma once

#include "kernels/skinny_gemm.h"
#include "kernels/skinny_schedule.h"
#include "ops/weights.h"

namespace gmg {

// What the host knows of the rows, whose true counts stay on the device.
struct RowLoad {
  // `rows` in all, of which one expert can have `max_rows`, unless a token names it twice.
  RowLoad(int64_t rows, int experts, int max_rows);

  int64_t rows;
  int experts;
  // Estimates, for rows that fall on experts at random.
  double busy_experts;
  int likely_max;

  // No routing makes more groups of up to `group_rows` rows.
  int64_t max_groups(int group_rows) const;
};

const SkinnyKernel& select_skinny_kernel(const SkinnyGemm& gemm, const RowLoad& load,
                                         const GpuSpec& gpu);

// `groups` is the most that there can be, each of up to `group_rows` rows.
SkinnySchedule schedule_skinny_gemm(const SkinnyKernel& kernel, const SkinnyGemm& gemm,
                                    const RowLoad& load, int group_rows, int groups,
                                    const GpuSpec& gpu);

// For an skinny GEMM on its own, with at least one row and one column.
RowLoad load_of(const SkinnyGemm& gemm);
double few_row_microseconds(const SkinnyKernel& kernel, const SkinnyGemm& gemm, const GpuSpec& gpu);
void run_few_rows(const SkinnyGemm& gemm, const Stream& stream);

}  // namespace gmg
