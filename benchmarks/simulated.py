"""Import this first: it registers the simulated accelerator, and sends records to a temporary folder."""

import atexit
import importlib
import logging
import os
import shutil
import tempfile

from tests.support import simdev

DEVICE = simdev.install()
importlib.import_module("tests.support.quiet")
logging.getLogger("observatory").setLevel(logging.CRITICAL)
tempfile.tempdir = tempfile.mkdtemp()
os.environ.update(OBSERVATORY_DIR=tempfile.mkdtemp(), OBSERVATORY_SUMMARY="false")
atexit.register(shutil.rmtree, tempfile.tempdir, ignore_errors=True)
