#!/bin/sh
# Run a command where it sees only loopback and its own processes, which end with it.
# Needs no privileges.
#
# usage: only-loopback.sh COMMAND...
#
# The shell stays as the first process, to reap orphans.
exec unshare --map-root-user --net --pid --mount-proc --kill-child \
  sh -c 'ip link set lo up && "$@"; exit $?' sh "$@"
