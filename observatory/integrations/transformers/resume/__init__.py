"""Corrections of Trainer's resume, and of what it loads from a checkpoint."""
