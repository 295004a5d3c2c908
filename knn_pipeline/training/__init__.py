"""Fine-tuning with the `Trainer` of transformers. `loop` serves the classifiers here and the rationale models."""
