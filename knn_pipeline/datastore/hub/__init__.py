"""Datastores and models on their way out: saved beside each other, or committed to the Hub."""
