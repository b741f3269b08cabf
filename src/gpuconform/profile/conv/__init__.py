"""The profile of conv."""
