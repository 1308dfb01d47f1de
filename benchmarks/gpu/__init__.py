"""Timings on a GPU, and counts from compiling for one."""
