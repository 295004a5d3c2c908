"""The Space. Its variables choose the datastore and the model; README.md lists them."""

import os

import knn_pipeline

if __name__ == "__main__":
    knn_pipeline.serve(
        os.environ.get("KNN_DATASTORE") or None,
        revision=os.environ.get("KNN_DATASTORE_REVISION") or None,
        model=os.environ.get("KNN_MODEL") or None,
        allow_build=os.environ.get("KNN_ALLOW_BUILD", "").lower() in ("1", "true", "yes", "on"),
        host=None,  # The Space names its address and port in Gradio's own variables.
    )
