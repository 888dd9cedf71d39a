"""What the tests and the benchmarks share: real servers, stand-ins for providers, and made-up conversations."""
