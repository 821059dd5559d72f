# From the repository's root:
#   docker build --file infra/Dockerfile --target cpu --tag lknn:cpu .
#   docker build --file infra/Dockerfile --target cuda --tag lknn:cuda .
FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_CONSTRAINT=/opt/lknn/constraints.txt
RUN useradd --create-home --uid 1000 lknn && install --directory --owner lknn /data
COPY constraints.txt infra/service.sh infra/dask.yaml /opt/lknn/
WORKDIR /data

FROM base AS cpu
# A mirror of PyTorch's index of CPU builds, if that cannot be reached.
ARG TORCH_INDEX
RUN --mount=target=/source,rw \
    /source/infra/install-torch.sh python && pip install "/source[s3,xlsx,hdf5,dashboard]"
USER 1000
CMD ["lknn", "--help"]

# torch's wheels bring CUDA with them, and the container runtime brings the driver.
FROM base AS cuda
# Triton compiles a small launcher for each kernel.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=target=/source,rw pip install "/source[s3,xlsx,hdf5,dashboard]"
USER 1000
CMD ["lknn", "--help"]
