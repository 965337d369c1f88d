# An image with elasticd, torch and the DPO trainer. Build your job's image on top of it.
#
#   docker build --tag elasticd .
#
# To keep the torch of a base image that has one, add these. InfiniBand needs such an image too,
# since NCCL loads the host adapter's libraries from it.
#
#   --build-arg BASE_IMAGE=... --build-arg TORCH=torch
ARG BASE_IMAGE=python:3.12
FROM ${BASE_IMAGE}

# A base image may have another user, or a Python that belongs to its distribution.
USER root
ARG PIP_BREAK_SYSTEM_PACKAGES=1

ARG TORCH=torch==2.13.0
RUN python3 -m pip install --no-cache-dir "${TORCH}"

ARG EXTRAS=huggingface,parquet
COPY . /tmp/elasticd
RUN python3 -m pip install --no-cache-dir "/tmp/elasticd[${EXTRAS}]" && rm -r /tmp/elasticd

RUN useradd --uid 65532 --user-group --create-home elasticd
# Kubernetes can check runAsNonRoot only against a number.
USER 65532:65532
WORKDIR /home/elasticd
ENTRYPOINT ["elasticd"]
CMD ["--help"]
