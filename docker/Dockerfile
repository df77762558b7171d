# Two targets: `gateway`, which has no torch, and `worker`, which runs workers and nodes.
# Libraries come before our own code, so that a change to the code rebuilds only small layers.

# Any Debian with Python 3.11 or newer.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS base
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --home-dir /cache petalgate \
 && install -d -o petalgate -g petalgate /cache /cache/digests /cache/gpu /data /swarm /swarm/tmp \
      /secrets/cluster /secrets/grafana /secrets/postgres /secrets/prometheus \
 && python -m venv /opt/petalgate
ENV PATH=/opt/petalgate/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

FROM base AS requirements
COPY pyproject.toml docker/requirements.py /src/
RUN cd /src && python requirements.py >gateway.txt && python requirements.py worker nf4 >worker.txt \
 && python requirements.py cuda >cuda.txt && python requirements.py postgres >postgres.txt

# The package is built with its CPU kernels, so that the images need no compiler for them.
FROM base AS package
RUN apt-get update -qq && apt-get install -qq --no-install-recommends gcc libc6-dev >/dev/null
COPY . /src
RUN pip install --quiet --no-deps --no-warn-script-location --root /package /src \
 && ls /package/opt/petalgate/lib/*/site-packages/petalgate_worker/model/kernels/prebuilt/matmul-*.so \
 && cp /src/docker/health.py /src/docker/make_secrets.py /package/opt/petalgate/

FROM base AS gateway-libraries
COPY constraints.txt /build/
COPY --from=requirements /src/gateway.txt /build/
RUN pip install --quiet -c /build/constraints.txt -r /build/gateway.txt

FROM gateway-libraries AS gateway
COPY --from=requirements /src/postgres.txt /build/
RUN pip install --quiet -c /build/constraints.txt -r /build/postgres.txt
COPY --from=package /package/opt/petalgate /opt/petalgate
USER 10001:10001
ENV PETALGATE_DATA_DIR=/data PETALGATE_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["petalgate"]
CMD ["gateway"]

FROM gateway-libraries AS worker-libraries
# cpu, cuda, or cu126 for cards before Turing and drivers before 580. torch's CUDA builds bring the CUDA libraries;
# the driver comes from the host.
ARG TORCH=cpu
COPY scripts/install_torch.sh /build/scripts/
COPY --from=requirements /src/worker.txt /src/cuda.txt /build/
# Triton compiles C when it runs. `===` passes over a +cpu build that an index may offer.
RUN case "$TORCH" in \
      cpu) UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 sh /build/scripts/install_torch.sh /opt/petalgate \
        && pip uninstall --quiet --yes uv ;; \
      cuda | cu126) apt-get update -qq && apt-get install -qq --no-install-recommends gcc libc6-dev >/dev/null \
        && rm -r /var/lib/apt/lists/* \
        && if [ "$TORCH" = cuda ]; then pip install --quiet "$(sed -n 's/^torch==/torch===/p' /build/constraints.txt)"; \
           else TORCH_BUILD=$TORCH UV_NO_CACHE=1 sh /build/scripts/install_torch.sh /opt/petalgate; fi \
        && pip install --quiet -c /build/constraints.txt -r /build/cuda.txt ;; \
      *) echo "TORCH is cpu, cuda or cu126, not $TORCH" >&2; exit 1 ;; \
    esac \
 && pip install --quiet -c /build/constraints.txt -r /build/worker.txt
RUN mkdir -p /opt/cache/petalgate && ln -s /cache/digests /opt/cache/petalgate/digests \
 && ln -s /cache/gpu /opt/cache/petalgate/gpu
ENV XDG_CACHE_HOME=/opt/cache

FROM worker-libraries AS worker
COPY --from=package /package/opt/petalgate /opt/petalgate
USER 10001:10001
ENV HF_HOME=/cache/huggingface PETALGATE_DATA_DIR=/swarm
ENTRYPOINT ["petalgate"]
CMD ["worker"]
