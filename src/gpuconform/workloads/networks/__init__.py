"""Forward passes of VGG-19 and AlexNet, with a subject doing the convolutions."""
