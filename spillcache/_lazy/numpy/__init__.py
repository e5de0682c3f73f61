"""NumPy's functions on sources. NumPy does the arithmetic, on tiles, and says what dtype comes out.

Each module has `HANDLERS`, from a function of NumPy's to one that is given that function, its first argument,
and by name the others that are not at their defaults. Lazy arrays come as sources, and a result that stays
lazy is a source. A handler names the arguments that it covers, and raises `NotCoveredError` for what else it
cannot do. `dispatch` then loads the arrays, and lets NumPy do it.
"""
