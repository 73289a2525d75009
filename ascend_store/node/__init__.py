"""The pool's service on one host. It never looks inside a page."""
