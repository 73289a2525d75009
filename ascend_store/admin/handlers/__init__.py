"""Answers the admin process, in the node's thread and in slices, so that no engine waits."""
