"""Judging the decoder's logits and memory."""
