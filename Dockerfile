# docker build -t tiercel .
# docker build -t tiercel:cuda --target cuda .

# Ray, which the cluster extra needs, has no build for a later Python.
FROM python:3.14-slim-bookworm AS python-base
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04 AS cuda-toolkit


FROM python-base AS compiler
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/* \
    && python -m venv /opt/tiercel
ENV PATH=/opt/tiercel/bin:$PATH
WORKDIR /source
COPY . .


FROM compiler AS cpu-build
ARG EXTRAS=""
RUN --mount=type=cache,target=/root/.cache/pip \
    pip install ".${EXTRAS:+[$EXTRAS]}" -Ccmake.define.TIERCEL_CUDA=OFF


# The backend links the CUDA runtime statically, so only the build needs the toolkit.
FROM compiler AS cuda-build
ARG EXTRAS=""
RUN --mount=type=cache,target=/root/.cache/pip \
    --mount=from=cuda-toolkit,source=/usr/local/cuda-13.0,target=/usr/local/cuda \
    pip install ".[cuda${EXTRAS:+,$EXTRAS}]" -Ccmake.define.TIERCEL_CUDA=ON


FROM python-base AS runtime
RUN apt-get update \
    && apt-get install -y --no-install-recommends curl libstdc++6 tini \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 tiercel \
    && useradd --uid 10001 --gid 10001 --home-dir /var/lib/tiercel --no-create-home tiercel \
    && install -d -o 10001 -g 10001 -m 700 /var/lib/tiercel /var/cache/tiercel
# On an address other than loopback, the server enables TLS and requires a key.
ENV PATH=/opt/tiercel/bin:$PATH \
    TIERCEL_HOST=0.0.0.0 \
    TIERCEL_HOME=/var/lib/tiercel \
    TIERCEL_CACHE=/var/cache/tiercel/packed \
    HF_HOME=/var/cache/tiercel/huggingface
# Kubernetes can verify runAsNonRoot only for a numeric user.
USER 10001:10001
VOLUME ["/var/lib/tiercel", "/var/cache/tiercel"]
EXPOSE 8443
# The check cannot see the server's flags, so it tries both schemes. The start period covers a
# download, and ends at the first success.
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m \
    CMD curl -fsk --noproxy '*' "https://127.0.0.1:${TIERCEL_PORT:-8443}/readyz" \
    || curl -fsS --noproxy '*' "http://127.0.0.1:${TIERCEL_PORT:-8000}/readyz" \
    || exit 1
# As process 1, the server would ignore SIGTERM until gunicorn has installed its handlers.
ENTRYPOINT ["tini", "--", "tiercel"]
CMD ["serve"]


FROM runtime AS cuda
COPY --from=cuda-build /opt/tiercel /opt/tiercel
# The container toolkit mounts the CUDA driver for `compute`, and NVML for `utility`. With
# TIERCEL_DEVICE, a container that has no GPU fails instead of running slowly on the CPU. The
# driver caches the kernels that it compiles for a GPU newer than sm_90.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TIERCEL_DEVICE=cuda \
    CUDA_CACHE_PATH=/var/cache/tiercel/cuda


# The last stage is the default target.
FROM runtime AS cpu
COPY --from=cpu-build /opt/tiercel /opt/tiercel
