"""The harness, and the benchmarks that run in it. Sent to nodes: heavy imports stay inside functions."""
