"""The findings that Observatory can report, by subject. `findings.CATALOG` joins them."""
