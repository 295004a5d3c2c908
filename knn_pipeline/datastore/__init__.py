"""Labelled rows with their keys: building, searching, voting, the stored format and the Hub."""
