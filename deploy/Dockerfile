# From the top folder: docker build --file deploy/Dockerfile --tag convoy .
FROM debian:12-slim AS build
COPY . /source
RUN /source/dev build && cmake --install /source/build --prefix /stage --strip \
    && cp /source/build/bin/train-fashion /stage/bin/

FROM debian:12-slim AS runtime
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl libabsl20220623 libc-ares2 libgloo0 libjansson4 \
        libmicrohttpd12 libprotobuf-c1 libre2-9 libxxhash0 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /stage /usr/local
RUN ldconfig

# The same, with what the example needs.
FROM runtime AS example
RUN apt-get update \
    && apt-get install --yes --no-install-recommends dataset-fashion-mnist libopenblas0-pthread \
    && rm -rf /var/lib/apt/lists/*
USER 65534
ENTRYPOINT ["train-fashion"]

FROM runtime AS lighthouse
USER 65534
EXPOSE 29510 29511
HEALTHCHECK CMD ["curl", "--fail", "--silent", "http://127.0.0.1:29511/health"]
ENTRYPOINT ["convoy", "lighthouse", "--bind", "0.0.0.0:29510", "--http", "0.0.0.0:29511"]
