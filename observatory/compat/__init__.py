"""Other libraries' private names, and what differs between their releases."""
