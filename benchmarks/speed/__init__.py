"""How fast explaining, building and searching are, beside what a user would otherwise run."""
