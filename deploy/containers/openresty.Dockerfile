# OpenResty with the rock. From the project's root:
#   docker build -f deploy/containers/openresty.Dockerfile -t ratelimitly-openresty .

FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN make install PREFIX=/usr/local DESTDIR=/rock

# OpenResty looks for modules under /usr/local too.
FROM openresty/openresty:bookworm
COPY --from=build /rock/ /
COPY nginx-conf/ratelimitly-http.conf deploy/containers/nginx.conf deploy/containers/ratelimitly.conf /usr/local/openresty/nginx/conf/
EXPOSE 8080
