# With no EXTRAS this is the gateway, which has no torch. Build it from the clone's root.
ARG BASE_IMAGE=python:3.14-slim
FROM ${BASE_IMAGE}

RUN useradd --uid 10001 --create-home stagemesh \
    && install -d -o stagemesh /models /run/nats \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH HF_HOME=/models PYTHONUNBUFFERED=1

ARG PIP_INDEX_URL
ARG PIP_FIND_LINKS
ARG PIP_NO_INDEX
ARG PIP_TRUSTED_HOST
ARG EXTRAS
ARG TORCH_INDEX

# Triton and `torch.compile` build their launchers as they run.
RUN if [ -n "$EXTRAS" ] && ! command -v g++; then \
    apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists; fi

# The dependencies come first, under an empty package, so that a change of the source does not fetch them again.
COPY pyproject.toml constraints.txt /src/
RUN cd /src && mkdir -p shared gateway workers/llm workers/codec workers/diffusion && touch README.md \
    && pip install --no-cache-dir --constraint constraints.txt ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} \
        ".${EXTRAS:+[$EXTRAS]}"
COPY . /src
RUN pip install --no-cache-dir --no-deps --force-reinstall /src

USER 10001
WORKDIR /home/stagemesh
ENTRYPOINT ["stagemesh"]
CMD ["gateway"]
