"""Memory patterns and exact products under sustained load."""
