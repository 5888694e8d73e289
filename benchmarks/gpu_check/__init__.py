"""`make gpu-check`. The leading process needs only the standard library, so that it can say what is missing."""
