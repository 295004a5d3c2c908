"""One module per tab. Each has `draw`, which gives the tab's HTML, and the actions that its controls call."""
