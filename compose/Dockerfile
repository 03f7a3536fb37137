# A node for distlab: Python and the job's packages. The lab copies in its own files and the project.
#
#   docker build -t my-node --build-arg PACKAGES="torch lightning" compose
#   docker build -t my-node --build-arg CUDA=1 compose
#
# A base needs `python` (3.10 or later) with pip.
ARG CPU_BASE=python:3.12-slim
ARG CUDA_BASE=pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime
# Any value chooses CUDA_BASE.
ARG CUDA=
ARG BASE=${CUDA:+$CUDA_BASE}
FROM ${BASE:-$CPU_BASE}

# Requirements, with spaces between them. What the base has already is kept.
ARG PACKAGES="torch numpy"
# pip reads these: for a mirror, or for PyTorch's much smaller CPU build.
ARG PIP_INDEX_URL
ARG PIP_EXTRA_INDEX_URL
RUN set -f && python -m pip install --no-cache-dir --disable-pip-version-check $PACKAGES
