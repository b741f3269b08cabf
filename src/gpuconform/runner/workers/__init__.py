"""Running the tests in xdist workers, each on one device, so that a crash or a hang costs one test."""
