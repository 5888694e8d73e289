"""What can be done about memory, in terms of torch alone."""
