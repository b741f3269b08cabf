"""The operators of language models, on the shapes that real models give them."""
