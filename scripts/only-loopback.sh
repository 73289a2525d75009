#!/bin/sh
# Run a command in a network namespace that has only loopback. Needs no privileges.
#
# usage: only-loopback.sh COMMAND...
exec unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' sh "$@"
