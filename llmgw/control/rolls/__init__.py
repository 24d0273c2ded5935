"""`node roll`: giving many nodes their turns of maintenance, a few at a time."""
