"""The profile of decode."""
