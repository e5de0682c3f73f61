"""NumPy's functions on lazy arrays. NumPy does the arithmetic, on tiles, and says what dtype comes out.

Each module has `HANDLERS`, from a function of NumPy's to one that is given that function, its first argument,
and by name the others that are not at their defaults. A handler names the arguments that it covers, and
gives `NotImplemented` for what else it cannot do. Then the next is tried, and at last the arrays are loaded.
"""
