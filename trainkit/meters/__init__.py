"""Reads memory from the operating system, NVML and torch."""
