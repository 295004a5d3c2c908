"""Explanations summed over a table, and a datastore's check of itself."""
