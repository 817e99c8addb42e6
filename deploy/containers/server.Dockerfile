# The server. From the project's root:
#   docker build -f deploy/containers/server.Dockerfile -t ratelimitly-server .

FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked -p ratelimitly-cli

# It has glibc and the public authorities' certificates, and runs as the user 65532.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /source/target/release/ratelimitly /usr/local/bin/
# For a state file, mount a volume here.
ENV STATE_DIRECTORY=/home/nonroot
EXPOSE 7080/udp 7081
ENTRYPOINT ["/usr/local/bin/ratelimitly"]
CMD ["serve", "--listen", "0.0.0.0:7080", "--metrics", "0.0.0.0:7081"]
