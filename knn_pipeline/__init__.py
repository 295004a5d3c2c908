"""Ask a Hugging Face model why."""
