# pepo-rl:cuda. torch, vLLM and the CUDA libraries are the base image's own builds.

# The sandbox needs bubblewrap 0.7, which is newer than Ubuntu 22.04's. Debian's build runs on that too.
FROM debian:bookworm-slim AS sandbox
# A release's packages change only by fixes, and their old versions leave the archive.
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install --yes --no-install-recommends bubblewrap \
 && rm -rf /var/lib/apt/lists/*

FROM vllm/vllm-openai:v0.32.0
USER root

COPY --from=sandbox /usr/bin/bwrap /usr/local/bin/
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install --yes --no-install-recommends libcap2 libselinux1 wget \
 && rm -rf /var/lib/apt/lists/* \
 && bwrap --version

ENV PATH=/opt/pepo/bin:$PATH LANG=C.UTF-8 RAY_USAGE_STATS_ENABLED=0
COPY docker/cuda.lock /opt/
# Over the base's packages, not in place of them: pip cannot remove those that apt installed.
RUN python3 -m venv --system-site-packages /opt/pepo \
 && pip install --no-cache-dir --no-deps --require-hashes --requirement /opt/cuda.lock

COPY . /opt/source
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --no-deps /opt/source && python3 -c 'import vllm, pepo_launch.jobs.training'

# Ubuntu may have a user 1000 of its own.
# Without ray_bootstrap_config.yaml, `ray start` asks cloud metadata addresses where it is.
RUN if id ubuntu; then userdel ubuntu; fi \
 && useradd --create-home --uid 1000 pepo \
 && echo '{}' > /home/pepo/ray_bootstrap_config.yaml \
 && install --directory --owner pepo --group pepo /home/pepo/runs /home/pepo/.cache
USER 1000:1000
WORKDIR /home/pepo
VOLUME ["/home/pepo/runs", "/home/pepo/.cache"]

ARG PEPO_IMAGE=pepo-rl:cuda
ENV PEPO_IMAGE=$PEPO_IMAGE
# The base's entrypoint starts a server.
ENTRYPOINT []
CMD ["pepo", "--help"]
