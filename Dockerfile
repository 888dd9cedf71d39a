# docker build -t winnow .
# docker build -t winnow:neural --target neural .
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
# The dependencies come first, so that a change to the source does not install them again.
COPY requirements requirements
RUN python3 -m venv /opt/winnow && /opt/winnow/bin/pip install -r requirements/core.txt -c requirements/all.txt redis
COPY pyproject.toml README.md LICENSE config.yaml ./
COPY policies policies
COPY gateway gateway
COPY winnow winnow
RUN /opt/winnow/bin/pip install --no-deps .

FROM build AS build-neural
# The default build of torch brings several gigabytes of CUDA. This takes pip's options for another source.
ARG TORCH_OPTIONS=""
RUN /opt/winnow/bin/pip install -c requirements/all.txt ${TORCH_OPTIONS} torch \
    && /opt/winnow/bin/pip install -c requirements/all.txt ".[neural]"
ARG SPACY_MODEL=en_core_web_sm
RUN if [ -n "${SPACY_MODEL}" ]; then /opt/winnow/bin/python -m spacy download "${SPACY_MODEL}"; fi

FROM ${BASE} AS runtime
RUN useradd --uid 10001 --no-create-home --home-dir /data winnow && install -d -o winnow -g winnow -m 700 /data
ENV PATH=/opt/winnow/bin:$PATH WINNOW_HOME=/data PYTHONUNBUFFERED=1
# A config.yaml mounted here is used in place of the shipped one.
WORKDIR /etc/winnow
USER 10001
VOLUME /data
EXPOSE 8080
HEALTHCHECK --interval=15s --start-period=5m \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8080); c.request('GET', '/health'); assert c.getresponse().status == 200"]
ENTRYPOINT ["winnow"]
CMD ["serve", "--host", "0.0.0.0"]

FROM runtime AS neural
COPY --from=build-neural /opt/winnow /opt/winnow

FROM runtime AS core
COPY --from=build /opt/winnow /opt/winnow
