"""The pytest plugin, and starting pytest with it."""
