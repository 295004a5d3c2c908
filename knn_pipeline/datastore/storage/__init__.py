"""A datastore's parts: rows, keys, indexes and manifest, in memory, on disk and on the Hub."""
