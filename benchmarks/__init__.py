"""Benchmarks. docs/performance.md gives their commands, methods and current results."""
