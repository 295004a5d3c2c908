"""Nearest-neighbour search: keys, the exact search and the graph index."""
