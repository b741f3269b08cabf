"""The memory of phi-1.5, part by part, against closed forms and the baseline. See tests/test_vram.py."""
