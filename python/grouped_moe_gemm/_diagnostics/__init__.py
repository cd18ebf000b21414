"""`GMG_CHECK=1`, and the report and self-test of `python -m grouped_moe_gemm info`."""
