"""Is an explanation about the model? The two tests of Wiegreffe, Marasović and Smith (EMNLP 2021).

`noise`, `attribution`, `occlusion`, `statistics`, `verdicts`, `robustness` and `importance` know only of a prediction
and an explanation. `knn` applies them to a datastore, and `knn_pipeline.rationales` to free-text rationales.
"""
