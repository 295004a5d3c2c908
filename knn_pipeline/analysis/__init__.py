"""Questions about many inputs at once: evaluation, the global report and the audit."""
