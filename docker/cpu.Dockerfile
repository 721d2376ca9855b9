# pepo-rl:cpu, for amd64 and arm64. It generates with the transformers engine.
FROM debian:bookworm-slim

# A release's packages change only by fixes, and their old versions leave the archive.
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install --yes --no-install-recommends bubblewrap ca-certificates python3-venv wget \
 && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/pepo/bin:$PATH LANG=C.UTF-8 RAY_USAGE_STATS_ENABLED=0
COPY docker/cpu.lock /opt/
RUN python3 -m venv /opt/pepo \
 && pip install --no-cache-dir --no-deps --require-hashes --requirement /opt/cpu.lock
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --no-deps --index-url "$TORCH_INDEX" torch==2.13.0+cpu

COPY . /opt/source
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --no-deps /opt/source && pip check

# Without ray_bootstrap_config.yaml, `ray start` asks cloud metadata addresses where it is.
RUN useradd --create-home --uid 1000 pepo \
 && echo '{}' > /home/pepo/ray_bootstrap_config.yaml \
 && install --directory --owner pepo --group pepo /home/pepo/runs /home/pepo/.cache
USER 1000:1000
WORKDIR /home/pepo
VOLUME ["/home/pepo/runs", "/home/pepo/.cache"]

ARG PEPO_IMAGE=pepo-rl:cpu
ENV PEPO_IMAGE=$PEPO_IMAGE
CMD ["pepo", "--help"]
