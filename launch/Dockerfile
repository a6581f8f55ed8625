# From the top of the checkout: docker build -f launch/Dockerfile -t tfdist .
# Build your own image on this one: install your simulator, and copy your env's module into /app.
FROM python:3.11-slim

# For a chief with a GPU: --build-arg PACKAGES='tensorflow[and-cuda]'
ARG PACKAGES=""
COPY README.md pyproject.toml setup.cfg /src/
COPY tfdist /src/tfdist
RUN pip install --no-cache-dir /src $PACKAGES && rm -rf /src && install -d -o 1000 -g 1000 /app

USER 1000:1000
WORKDIR /app
ENV PYTHONUNBUFFERED=1 HOME=/tmp
ENTRYPOINT ["tfdist"]
