"""Transformers models: loading them, and running them quickly for their predictions and hidden vectors."""
