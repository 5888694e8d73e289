"""Corrections of Trainer's count of steps and epochs."""
