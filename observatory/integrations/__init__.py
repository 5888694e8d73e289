"""The only code that patches a framework. Each package makes one a `Loop`, and corrects its bugs."""
