"""The vote of the nearest stored rows or passages. Both building and explaining drive it."""
