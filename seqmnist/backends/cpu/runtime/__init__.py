"""The JIT, the thread pool and the job scheduling that execute the emitted code."""
