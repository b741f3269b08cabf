"""The profile of qgemm."""
