"""The plugins that time and count."""
