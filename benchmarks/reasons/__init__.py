"""How often a reason is stated, how often it is right, and how often one is invented, on short and long texts."""
