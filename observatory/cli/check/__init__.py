"""`observatory check`: a few steps of a script, which then ends with nothing saved."""
