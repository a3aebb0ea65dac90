"""Recording the arithmetic of plain Python by running it on symbols, so that Numba can compile it.

Numba refuses much that a model is commonly written with, such as generator expressions, dictionaries of constants and
nested lists of mixed numbers, and it gives no derivative. A recording has none of those, and is easy to differentiate.
"""
