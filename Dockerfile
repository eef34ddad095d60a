# Upstream's CUDA 13 image has code for both the RTX 5090 (amd64) and the DGX Spark (arm64).
ARG LLAMA_IMAGE=ghcr.io/ggml-org/llama.cpp:server-cuda13
FROM ${LLAMA_IMAGE}

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates curl python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 draftgate \
    && useradd --uid 10001 --gid 10001 --create-home draftgate \
    && install -d -o draftgate -g draftgate /state /cache /secrets /models

# The demo extra fetches the model that is served when none is named.
COPY pyproject.toml README.md LICENSE /src/
COPY app /src/app
RUN python3 -m venv /opt/draftgate \
    && /opt/draftgate/bin/pip install --no-cache-dir '/src[demo]' \
    && rm -rf /src
COPY deploy/docker/entrypoint.py /opt/draftgate/entrypoint.py
RUN printf '#!/bin/sh\nexec /opt/draftgate/bin/python /opt/draftgate/entrypoint.py "$@"\n' \
        >/usr/local/bin/draftgate \
    && chmod 755 /usr/local/bin/draftgate /opt/draftgate/entrypoint.py

# Upstream keeps llama-server and its libraries in /app, and binds it to every interface.
ENV PATH=${PATH}:/app \
    LD_LIBRARY_PATH=/app${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} \
    LLAMA_ARG_HOST=127.0.0.1 \
    XDG_CACHE_HOME=/cache \
    PYTHONUNBUFFERED=1 \
    DRAFTGATE_LISTEN=0.0.0.0:8080 \
    DRAFTGATE_STATE_DIR=/state

USER 10001:10001
WORKDIR /models
EXPOSE 8080
# A first start may download a model and then load it.
HEALTHCHECK --interval=15s --timeout=5s --start-period=15m \
    CMD ["curl", "--fail", "--silent", "--noproxy", "*", "http://127.0.0.1:8080/health"]
ENTRYPOINT ["tini", "-s", "--", "draftgate"]
CMD ["serve"]
