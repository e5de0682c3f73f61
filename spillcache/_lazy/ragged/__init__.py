"""Sources whose rows each have a shape of their own, and the dense sources that read them."""
