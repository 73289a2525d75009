"""Jobs in, copies out."""
