"""What an explanation asks of a model (`interface.py`), and a file or a folder for each kind of model."""
