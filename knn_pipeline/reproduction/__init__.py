"""The paper's experiment, rerun beside this package's own way of tuning."""
