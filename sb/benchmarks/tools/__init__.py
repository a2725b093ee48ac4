"""Benchmarks that run another program and read its output."""
