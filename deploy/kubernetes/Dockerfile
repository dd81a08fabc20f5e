# `cargo xtask package` builds the image without Docker. This is for those who cannot run that.
# From the checkout: docker build -f deploy/kubernetes/Dockerfile -t localhost/apilb:0.2.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo xtask build

FROM debian:bookworm-slim
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates keepalived && rm -r /var/lib/apt/lists
COPY --from=build /src/target/release/apilb /usr/bin/apilb
ENTRYPOINT ["/usr/bin/apilb"]
