FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --profile dist --locked

# The C library and the public CAs, which apiCall.service needs, and no shell.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /src/target/dist/kubegate /usr/local/bin/kubegate
USER 65532:65532
# The proxy, the webhook and the admin port.
EXPOSE 8443 10250 8080
ENTRYPOINT ["/usr/local/bin/kubegate"]
CMD ["--help"]
