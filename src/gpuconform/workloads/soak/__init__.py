"""The soak: checks memory patterns and exact matrix products under sustained load."""
