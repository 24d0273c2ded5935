"""Adding, labelling and removing nodes, and their engines."""
