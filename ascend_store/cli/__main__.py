"""Runs the command line as `python -m ascend_store.cli`."""

from ascend_store.cli.main import main

main()
