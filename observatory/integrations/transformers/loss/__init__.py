"""The correction of a loss that Trainer gives the wrong weight."""
