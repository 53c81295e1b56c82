"""Importing DETR, and the checkpoints that UniT's authors published."""
