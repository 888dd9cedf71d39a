"""The benchmarks. docs/benchmarks.md says how to run each."""
