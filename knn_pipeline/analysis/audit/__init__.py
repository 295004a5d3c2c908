"""Is an explanation about the model?

The two tests of labels are those of Wiegreffe, Marasović and Smith (EMNLP 2021); the two of effects are ours.
`association` knows only of a prediction and an explanation. `auditing` applies it to a datastore, and
`knn_pipeline.rationales` to free-text rationales.
"""
