# From the checkout: docker build -f deploy/kubernetes/Dockerfile -t localhost/apilb:0.2.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo xtask build

FROM debian:bookworm-slim
COPY --from=build /src/target/release/apilb /usr/bin/apilb
ENTRYPOINT ["/usr/bin/apilb"]
