"""Kernels for NVIDIA GPUs, written with Pallas's Mosaic."""
