# The default target can do everything. `--target serving` only serves and monitors.
FROM python:3.11-slim AS source
WORKDIR /source
COPY . .
RUN python -m venv --without-pip /opt/pdscore && pip install --no-cache-dir 'pip>=25.1'

FROM source AS build-serving
RUN pip --python /opt/pdscore install --no-cache-dir -c constraints.txt --group serving \
    && pip --python /opt/pdscore install --no-cache-dir --no-deps .

FROM source AS build-full
RUN pip --python /opt/pdscore install --no-cache-dir -c constraints.txt '.[postgres,s3,otel,sas,dask]'

FROM python:3.11-slim AS base
RUN useradd --uid 10001 --create-home pdscore \
    && install -d -o pdscore -g pdscore /var/lib/pdscore
# On any address but loopback, the service will not start without API keys.
ENV PATH=/opt/pdscore/bin:$PATH \
    PDSCORE_STORE=/var/lib/pdscore/models \
    PDSCORE_HOST=0.0.0.0 \
    PDSCORE_PORT=8000
USER 10001
WORKDIR /var/lib/pdscore
# The store and, beside it, the default ledger.
VOLUME /var/lib/pdscore
EXPOSE 8000
# Not /readyz: a replica that has lost its database still scores, and a restart would not help it.
HEALTHCHECK --interval=10s --timeout=5s --start-period=20s \
    CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['PDSCORE_PORT']), timeout=4); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["pdscore"]
CMD ["serve"]

FROM base AS serving
COPY --from=build-serving /opt/pdscore /opt/pdscore

FROM base AS full
COPY --from=build-full /opt/pdscore /opt/pdscore
