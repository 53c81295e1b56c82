"""Fast R-CNN and MultiPath."""
