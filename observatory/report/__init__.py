"""Reading a record and showing it. Needs no torch."""
