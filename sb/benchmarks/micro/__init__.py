"""Benchmarks of one part: a device, a link, a collective."""
