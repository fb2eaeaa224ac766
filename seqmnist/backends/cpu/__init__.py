"""The CPU back end: scan graphs compiled by LLVM, and run on NumPy arrays by a thread pool.

`lowering` and `scheduler` turn scan graphs into a `program`, `codegen` emits LLVM IR for it, and
`runtime` compiles and runs that. `executable` binds the code to arrays, and `backend` implements
`backends.base.Scan` with it.
"""
