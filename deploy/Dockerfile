# From the repository's root: docker build -f deploy/Dockerfile -t tidegate .
# It compiles RocksDB too, which takes about 45 minutes on two cores.
FROM rust:1-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends libclang-dev
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    cargo build --locked --release --bin tidegate && cp target/release/tidegate /tidegate

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates curl libssl3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --system --uid 10001 --no-create-home tidegate \
    && install -d -o tidegate /data /data/files
COPY --from=build /tidegate /usr/local/bin/tidegate
USER 10001
VOLUME /data
WORKDIR /data/files
EXPOSE 9464 5464
HEALTHCHECK CMD ["curl", "-fsS", "http://127.0.0.1:9464/readyz"]
ENTRYPOINT ["tidegate"]
# These addresses need a password: set TIDEGATE_PASSWORD.
CMD ["serve", "--state", "/data/state", "--listen", "0.0.0.0:9464", "--pg-listen", "0.0.0.0:5464"]
