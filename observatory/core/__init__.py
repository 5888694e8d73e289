"""Events, findings, settings, catalogs and patching: what every other package builds on."""
