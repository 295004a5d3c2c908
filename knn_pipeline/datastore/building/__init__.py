"""From a labelled table to the contents of a datastore: reading, encoding, fitting and adding."""
