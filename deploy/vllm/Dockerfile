# vLLM with the connector. From the top of the checkout:
#   docker build -f deploy/vllm/Dockerfile -t vllm-kvpool:0.1.0 .
# For RDMA, add the extra that matches the image's CUDA, as in --build-arg EXTRA=te-cuda13.
ARG BASE=vllm/vllm-openai:v0.35.0

FROM ${BASE}
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ ibverbs-providers libcurl4 libnuma1 \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml CMakeLists.txt README.md LICENSE /src/kvpool/
COPY kvpool_client /src/kvpool/kvpool_client
COPY kvpool_server /src/kvpool/kvpool_server
ARG EXTRA=""
RUN python3 -m pip install --no-cache-dir "/src/kvpool${EXTRA:+[$EXTRA]}"
