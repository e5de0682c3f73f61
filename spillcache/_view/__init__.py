"""A cache as its reader sees it: stored fields as lazy arrays, and what is made of them."""
