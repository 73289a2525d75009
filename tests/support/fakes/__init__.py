"""Parts of the product that run in the test's process, with a clock that the test sets."""
