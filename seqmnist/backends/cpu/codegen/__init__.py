"""LLVM IR emitters. They run only when the object cache misses."""
