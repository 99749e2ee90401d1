# From the repository's root:
#   docker build -f deploy/Dockerfile -t maculink .
#   docker build -f deploy/Dockerfile -t maculink:cuda --target cuda .
# The default image has no extras. The `cuda` image has `cuda` and `train`.
ARG BASE=python:3.14-slim-bookworm

FROM ${BASE} AS cpu-install
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
COPY . .
RUN python -m venv /opt/maculink \
    && /opt/maculink/bin/pip install --constraint constraints.txt .

FROM cpu-install AS cuda-install
# An index of PyTorch builds, for another CUDA version than pip would choose.
ARG TORCH_INDEX
RUN /opt/maculink/bin/pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} \
        --constraint constraints.txt torch torchvision \
    && /opt/maculink/bin/pip install --constraint constraints.txt '.[cuda,train]'

FROM ${BASE} AS runtime
RUN groupadd --gid 10001 maculink \
    && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /var/lib/maculink maculink \
    && install -d -m 700 -o maculink -g maculink /var/lib/maculink
# XDG_DATA_HOME makes /var/lib/maculink the default data_dir.
ENV PATH=/opt/maculink/bin:$PATH \
    XDG_DATA_HOME=/var/lib \
    XDG_CACHE_HOME=/tmp \
    XDG_CONFIG_HOME=/tmp \
    PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /tmp
VOLUME /var/lib/maculink
EXPOSE 11112 8080
ENTRYPOINT ["maculink"]
CMD ["serve"]

# PyTorch's wheels carry the CUDA libraries; the host's container toolkit adds the driver.
FROM runtime AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=cuda-install /opt/maculink /opt/maculink

FROM runtime AS cpu
COPY --from=cpu-install /opt/maculink /opt/maculink
