# The official image runs as root, and so cannot hand a new volume to another user.
ARG NATS_IMAGE=nats:2.15-alpine
FROM ${NATS_IMAGE}
RUN mkdir -p /data /run/nats && chown 10001 /data /run/nats
COPY --chown=10001 nats.sh /usr/local/bin/
USER 10001
ENTRYPOINT ["sh", "/usr/local/bin/nats.sh"]
