"""The one table reader and writer."""
