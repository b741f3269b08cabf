"""The checks that are more than one call of one operator."""
