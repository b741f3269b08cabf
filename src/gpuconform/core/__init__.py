"""What every layer shares: outcomes, levels, findings, and reading and writing files."""
