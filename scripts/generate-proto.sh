#!/usr/bin/env bash
# Generate ascend_store/v1 from proto/, with the oldest protobuf that the package supports: code
# from a newer one does not load on it.
#
# usage: generate-proto.sh [--baseline]
#
# --baseline also makes today's proto the one that `buf breaking` compares with. Do so at a release.
# Needs with-oldest-grpc and buf on the PATH: scripts/install-test-tools.sh installs both.
set -euo pipefail
cd "$(dirname "$0")/.."

case "${1:-}" in
  "" | --baseline) ;;
  *) echo "usage: $0 [--baseline]" >&2 && exit 2 ;;
esac

out=${OUT_DIR:-.}
with-oldest-grpc "${PYTHON:-python3}" -m grpc_tools.protoc -Iproto \
  --python_out="$out" --pyi_out="$out" proto/ascend_store/v1/*.proto
if [ "${1:-}" = --baseline ]; then
  buf build proto --exclude-source-info -o proto/baseline.binpb
fi
