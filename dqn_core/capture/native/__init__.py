"""Recorded torch operations as one function of machine code. LLVM comes with llvmlite, so it needs no compiler."""
