"""Where a model errs, found with no datastore: groups of similar rows, and the rows most worth labelling."""
