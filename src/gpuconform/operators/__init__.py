"""What an operator is, the built-in ones with their references and cases, and the registry of subjects."""
