"""Limits on what comes from outside. Each lies well above real use; past one, the request is refused at once."""

MAX_TEXT_CHARACTERS = 1_000_000
MAX_WINDOWS = 10_000  # of one input
MAX_K = 4_096
MAX_LABELS = 10_000
MAX_LABELS_PER_ROW = 256
MAX_NEW_TOKENS = 4_096
MAX_JSON_DEPTH = 64
MAX_LINE_CHARACTERS = 2**24
MAX_RECORD_CHARACTERS = 2**29  # of a JSON document
MAX_SPARSE_CELLS = 10_000_000  # of a table in which under one cell in a hundred is filled
MAX_DECOMPRESSED_BYTES = 16 * 2**30
MAX_COMPRESSION_RATIO = 200  # once MAX_UNCHECKED_BYTES are unpacked
MAX_UNCHECKED_BYTES = 2**26
MAX_MANIFEST_BYTES = 64 * 2**20
MAX_UPLOAD_BYTES = 50 * 2**20
# The web app, where one visitor's work keeps others waiting.
MAX_APP_CHARACTERS = 20_000
MAX_APP_ROWS = 5_000
MAX_APP_TABLE_CHARACTERS = 2_000_000
MAX_APP_LABELS = 200
MAX_APP_QUEUE = 128
