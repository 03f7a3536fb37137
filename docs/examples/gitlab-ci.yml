# A .gitlab-ci.yml for a project whose requirements.txt has distlab and torch. Keep the job that suits your runners.

.distlab:
  timeout: 30m
  script:
    - python3 -m venv .venv
    - .venv/bin/pip install -r requirements.txt
    - .venv/bin/pytest -n auto --junitxml=junit.xml --distlab-out=distlab-runs
  artifacts:
    when: always
    expire_in: 1 week
    paths: [distlab-runs]
    reports:
      junit: junit.xml

# A runner with the shell executor, on a host that has Docker or allows user namespaces.
on-a-host:
  extends: .distlab
  tags: [shell]
  parallel:
    matrix:
      - DISTLAB_RUNTIME: [docker, namespaces]

# A runner with the Docker executor, set up for Docker-in-Docker with TLS. The engine cannot see the job's Python,
# so each scenario needs `cluster.image` or `cluster.build`, and each mark needs `image=` or `build=`.
in-a-container:
  extends: .distlab
  image: python:3.12-trixie
  services: [docker:dind]
  # The lab reaches an engine behind TLS, and builds images, through the `docker` command.
  before_script:
    - apt-get update
    - apt-get install -y --no-install-recommends docker-cli docker-buildx
  variables:
    DISTLAB_RUNTIME: docker
    DOCKER_HOST: tcp://docker:2376
    DOCKER_TLS_CERTDIR: /certs
    DOCKER_CERT_PATH: /certs/client
    DOCKER_TLS_VERIFY: "1"
