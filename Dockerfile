# indoubt, with the launchers and the database servers that most agents need. docs/safety.md says how to add an agent's own libraries.
FROM python:3.15-slim

COPY --from=node:26-slim /usr/local/bin/node /usr/local/bin/
COPY --from=node:26-slim /usr/local/lib/node_modules /usr/local/lib/node_modules

RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl git libatomic1 postgresql redis-server \
    && rm -rf /var/lib/apt/lists/* \
    && ln -s ../lib/node_modules/npm/bin/npm-cli.js /usr/local/bin/npm \
    && ln -s ../lib/node_modules/npm/bin/npx-cli.js /usr/local/bin/npx

COPY pyproject.toml README.md LICENSE /opt/indoubt/
COPY src /opt/indoubt/src
RUN pip install --no-cache-dir /opt/indoubt uv

WORKDIR /project
ENTRYPOINT ["indoubt"]
