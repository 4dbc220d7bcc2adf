# indoubt, with the launchers that most agents need. docs/safety.md says how to add an agent's own libraries.
FROM python:3.13-slim

RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl git nodejs npm \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /opt/indoubt/
COPY src /opt/indoubt/src
RUN pip install --no-cache-dir /opt/indoubt uv

WORKDIR /project
ENTRYPOINT ["indoubt"]
