from knn_pipeline.cli import main

main()
