"""The convolutions of VGG-19 and AlexNet, run in sequence by a subject."""
