"""Checks of the decoder's logits and memory."""
