# From the repository's root:
#   docker build -f docker/Dockerfile --build-arg EXTRA=cuda12 -t edtrainer:cuda12 .
# CUDA and the TPU runtime come as wheels, so one base serves all. It needs libstdc++, and Python with venv.
ARG BASE_IMAGE=python:3.12-slim-bookworm
FROM ${BASE_IMAGE}

# cpu, cuda12, cuda13 or tpu
ARG EXTRA=cpu
ARG UV_NO_CACHE=1
ARG UV_PYTHON_DOWNLOADS=never
ARG UV_PROJECT_ENVIRONMENT=/opt/edtrainer

# Dependencies first, so that a change to the code rebuilds only the last, small layer.
WORKDIR /src
COPY pyproject.toml uv.lock ./
RUN python3 -m venv /opt/uv \
 && /opt/uv/bin/pip install --no-cache-dir uv==0.13.15 \
 && if [ "$EXTRA" != cpu ]; then set -- --extra "$EXTRA"; fi \
 && /opt/uv/bin/uv sync --frozen --no-dev --no-install-project --extra kubernetes --extra s3 --extra wandb "$@"

COPY README.md LICENSE ./
COPY install install
COPY edtrainer edtrainer
# /work and /cache are open to all, so that `--user` can name whoever owns the mounted files.
RUN /opt/uv/bin/uv pip install --python /opt/edtrainer --no-deps . \
 && useradd --uid 1000 --create-home edtrainer \
 && install -d -m 1777 /work /cache

ENV PATH=/opt/edtrainer/bin:$PATH \
    XDG_CACHE_HOME=/cache \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /work
ENTRYPOINT ["edtrainer"]
CMD ["--help"]
