"""The measured memory of a set of jobs against its prediction. See tests/test_vram_prediction.py."""
