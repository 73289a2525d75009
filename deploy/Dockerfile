# The node, the `ascend-store` commands, and Mooncake's master and owners. From the repository's root:
#
#   docker build -f deploy/Dockerfile --build-arg BACKENDS=mooncake-cpu,yuanrong -t IMAGE .

# Debian or Ubuntu, with Python 3.10 or newer as python3. The backend `mooncake` needs a base that has
# CUDA's runtime, and `mooncake-npu` one that has CANN.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS system
# Extras of pyproject.toml, with commas between them. `redis` is always in, for the fleet.
ARG BACKENDS=mooncake-cpu
ARG DEBIAN_FRONTEND=noninteractive
USER 0
# pip would only warn of a misspelt extra.
RUN set -eu; packages= mooncake=; \
    for backend in $(echo "$BACKENDS" | tr , ' '); do \
      case $backend in \
        redis) ;; \
        mooncake | mooncake-cpu | mooncake-npu) \
          [ -z "$mooncake" ] || { echo "BACKENDS: choose one of $mooncake and $backend" >&2; exit 2; }; \
          mooncake=$backend packages="$packages ibverbs-providers libcurl4 libnuma1 tini" ;; \
        memcache) packages="$packages ibverbs-providers" ;; \
        yuanrong) packages="$packages ibverbs-providers libgomp1 libibmad5 librdmacm1" ;; \
        *) echo "BACKENDS: $backend is none of redis, mooncake-cpu, mooncake, mooncake-npu," \
             "memcache and yuanrong" >&2; exit 2 ;; \
      esac; \
    done; \
    apt-get update; \
    apt-get install -y --no-install-recommends ca-certificates libstdc++6 $packages; \
    rm -rf /var/lib/apt/lists/*

FROM system AS build
ARG DEBIAN_FRONTEND=noninteractive
# Only the distribution's own Python comes without headers and venv.
RUN set -eu; python=; \
    [ "$(python3 -c 'import sys; print(sys.base_prefix)')" != /usr ] || python="python3-dev python3-venv"; \
    apt-get update; \
    apt-get install -y --no-install-recommends gcc libc6-dev $python; \
    python3 -m venv /opt/ascend-store
ARG BACKENDS=mooncake-cpu
COPY . /src
WORKDIR /opt/ascend-store
# The backends' libraries are held to the versions that the tests run. pip goes on without the C
# extension if that fails to compile, hence the import.
RUN set -eu; \
    extras=$(echo redis "$BACKENDS" | tr , ' ' | xargs | tr ' ' ,); \
    bin/pip install --no-cache-dir -c /src/requirements-backends.txt "/src[$extras]"; \
    bin/python -c 'import ascend_store.hostcopy._native'
# As process 1 Mooncake's owner outlives SIGTERM, so its programs run under an init.
RUN set -eu; \
    for name in mooncake_master mooncake_client; do \
      program=$(echo "$PWD"/lib/python3.*/site-packages/mooncake/$name); \
      [ -e "$program" ] || continue; \
      printf '#!/bin/sh\nexec tini -s -- %s "$@"\n' "$program" > bin/$name; \
      chmod 755 "$program" bin/$name; \
    done

FROM system
COPY --from=build /opt/ascend-store /opt/ascend-store
# /tmp is all that has to be writable, so any user will do.
ENV PATH=/opt/ascend-store/bin:$PATH HOME=/tmp
USER 10001:10001
ENTRYPOINT ["ascend-store"]
CMD ["serve"]
