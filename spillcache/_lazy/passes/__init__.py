"""Going over a source in pieces that fit the budget."""
