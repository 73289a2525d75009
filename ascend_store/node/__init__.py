"""The pool's service on one host. It never looks inside a page."""

LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"
