# This is an image for prune-cronjob.yaml. It has not been built or run yet.
#
#   make dist
#   docker build -f examples/Dockerfile -t your-registry.example/s3ckpt:0.2.0 build/dist
FROM debian:12-slim AS unpacked
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates
COPY s3ckpt-*-linux-*.tar.gz /s3ckpt.tar.gz
RUN mkdir /opt/s3ckpt && tar -xzf /s3ckpt.tar.gz -C /opt/s3ckpt --strip-components=1

FROM debian:12-slim
COPY --from=unpacked /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=unpacked /opt/s3ckpt /usr/local
USER 65534
ENTRYPOINT ["s3ckpt"]
