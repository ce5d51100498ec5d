# This file is untested: no image has been built from it.
#
#     docker build -t clicktally .
#     docker run -p 8080:8080 -v clicktally:/data -v ./config.toml:/etc/clicktally/config.toml:ro clicktally
#
# The config needs [[tokens]], because without them the server refuses to listen beyond loopback.

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --no-default-features --features kafka,databases,s3

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --system clicktally \
    && install --directory --owner clicktally /data
COPY --from=build /source/target/release/clicktally /usr/local/bin/
USER clicktally
ENV CLICKTALLY_DATA_DIR=/data CLICKTALLY_LISTEN=0.0.0.0:8080
VOLUME /data
EXPOSE 8080
ENTRYPOINT ["clicktally"]
CMD ["serve", "--config", "/etc/clicktally/config.toml"]
