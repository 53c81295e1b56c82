"""Detectors made of several methods."""
