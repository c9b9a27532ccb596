# The master, the node, the router and the other commands, without torch.
# From the top of the checkout:
#   docker build -f deploy/Dockerfile -t kvpool:0.1.0 .
# For RDMA, add --build-arg EXTRA=te-cpu. For EFA, add EXTRA=te-efa-cpu, and a BASE whose libfabric
# is 1.18 or later, such as python:3.12-slim-trixie.
ARG BASE=python:3.12-slim-bookworm

FROM ${BASE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
WORKDIR /src
COPY pyproject.toml CMakeLists.txt README.md LICENSE ./
COPY kvpool_client kvpool_client
COPY kvpool_server kvpool_server
ARG EXTRA=""
RUN python3 -m venv /opt/kvpool && /opt/kvpool/bin/pip install --no-cache-dir ".[route${EXTRA:+,$EXTRA}]"

FROM ${BASE}
ARG EXTRA=""
RUN useradd --uid 7451 --user-group --no-create-home kvpool \
    && if [ -n "$EXTRA" ]; then \
        apt-get update \
        && apt-get install -y --no-install-recommends ibverbs-providers libcurl4 libnuma1 \
            $(case "$EXTRA" in *te-efa*) echo libfabric1;; esac) \
        && rm -rf /var/lib/apt/lists/*; \
    fi
COPY --from=build /opt/kvpool /opt/kvpool
ENV PATH=/opt/kvpool/bin:$PATH
USER 7451:7451
ENTRYPOINT ["kvpool"]
CMD ["serve"]
