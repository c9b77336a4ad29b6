# docker compose up --build --wait
#
# Any STANCHION_ or OTEL_ variable can go in a .env file beside this one. See docs/deploy.md.
name: stanchion

x-hardened: &hardened
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local} # which rotates

x-environment: &environment
  STANCHION_NATS_URL: nats://nats:4222
  STANCHION_REDIS_URL: redis://redis:6379
  STANCHION_HOST: 0.0.0.0
  STANCHION_PROBE_PORT: 9000
  STANCHION_LOG_FORMAT: ${STANCHION_LOG_FORMAT:-json}
  OTEL_EXPORTER_OTLP_ENDPOINT:
  # Every service gets all of .env. So secrets are blanked, and let through where they are needed.
  STANCHION_API_KEY: ""
  STANCHION_ADMIN_KEY: ""
  VLLM_API_KEY: ""
  HF_TOKEN: ""

x-service: &service
  <<: *hardened
  init: true
  tmpfs: [/tmp]
  env_file: [{path: .env, required: false}]
  environment: *environment
  healthcheck:
    test: [CMD, healthcheck]
    interval: 5s
    timeout: 5s
    start_period: 30m # a first start downloads the model
  stop_grace_period: 135s # STANCHION_DRAIN_TIMEOUT, and time to exit
  # Services start in any order. These are for stopping, which goes in reverse.
  depends_on: [nats, redis]

x-worker-environment: &worker-environment
  <<: *environment
  STANCHION_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  STANCHION_SERVED_MODEL_NAME:
  HF_TOKEN:

x-worker: &worker
  <<: *service
  environment: *worker-environment
  volumes: [models:/cache]

services:
  gateway:
    <<: *service
    image: stanchion-gateway
    build: {context: ., target: gateway}
    entrypoint: [with-keys-check, /secrets, stanchion]
    command: [gateway]
    # A folder, since a file that is mounted by itself stays as it was when an editor replaces it.
    volumes: [./docker/secrets:/secrets:ro]
    environment:
      <<: *environment
      STANCHION_PORT: 8000
      STANCHION_API_KEY:
      STANCHION_ADMIN_KEY:
      VLLM_API_KEY:
      STANCHION_KEYS_FILE: # /secrets/keys.yaml
      STANCHION_SSL_CERTFILE:
      STANCHION_SSL_KEYFILE:
      STANCHION_ROOT_PATH:
      STANCHION_ACCESS_LOG:
      # Or the model would count as retired, and get 404s, while its workers are being replaced.
      STANCHION_EXPECTED_MODELS:
        ${STANCHION_EXPECTED_MODELS:-${STANCHION_SERVED_MODEL_NAME:-${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}}}
      # It cannot tell where its port is published. Keys, or a BIND of 0.0.0.0, allow any name.
      STANCHION_ALLOWED_HOSTS:
        ${STANCHION_ALLOWED_HOSTS:-${BIND:-localhost},${STANCHION_API_KEY:+*,}${VLLM_API_KEY:+*,}${STANCHION_KEYS_FILE:+*,}gateway}
    ports: ["${BIND:-127.0.0.1}:${PORT:-8000}:8000"]
    depends_on: # so that they are still there while it finishes its streams
      scheduler: {condition: service_started}
      grammar: {condition: service_started}
      worker: {condition: service_started}
      worker-cuda: {condition: service_started, required: false}
      worker-npu: {condition: service_started, required: false}

  scheduler:
    <<: *service
    image: stanchion-scheduler
    build: {context: ., target: scheduler}
    command: [scheduler]

  grammar:
    <<: *service
    image: stanchion-grammar
    build: {context: ., target: grammar, args: [TORCH_INDEX_URL]}
    command: [grammar]

  worker:
    <<: *worker
    image: stanchion-worker-cpu
    build: {context: ., target: worker-cpu, args: [TORCH_INDEX_URL]}
    # Told their number, the workers divide the machine's cores and memory.
    command: [worker, --device, cpu, --workers, "${WORKERS:-1}"]
    deploy: {replicas: "${WORKERS:-1}"}

  worker-cuda:
    <<: *worker
    profiles: [cuda]
    image: stanchion-worker-cuda
    build: {context: ., target: worker-cuda, args: [CUDA_TORCH_INDEX_URL]}
    command: [worker, --device, cuda]
    shm_size: 1g
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${GPU:-0}"], capabilities: [gpu]}]

  worker-npu:
    <<: *worker
    profiles: [npu]
    image: stanchion-worker-npu
    build: {context: ., target: worker-npu, args: [CANN_IMAGE, TORCH_INDEX_URL]}
    command: [worker, --device, npu]
    shm_size: 1g
    group_add: ["${NPU_GROUP:-1000}"] # the group that owns /dev/davinci*
    devices:
      - /dev/davinci${NPU:-0}
      - /dev/davinci_manager
      - /dev/devmm_svm
      - /dev/hisi_hdc
    volumes:
      - models:/cache
      - /usr/local/dcmi:/usr/local/dcmi:ro
      - /usr/local/bin/npu-smi:/usr/local/bin/npu-smi:ro
      - /usr/local/Ascend/driver/lib64:/usr/local/Ascend/driver/lib64:ro
      - /usr/local/Ascend/driver/version.info:/usr/local/Ascend/driver/version.info:ro
      - /etc/ascend_install.info:/etc/ascend_install.info:ro

  nats:
    <<: *hardened
    image: nats:2.11-alpine
    user: "10001"
    command: [nats-server, --config, /etc/nats/stanchion.conf]
    volumes:
      - ./docker/nats.conf:/etc/nats/stanchion.conf:ro
      # A new volume takes the mode of the folder that it covers, and any user may write this one.
      - batches:/var/tmp
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 5s

  redis:
    <<: *hardened
    image: redis:7.2-alpine
    user: "10001"
    # All that it holds can be computed or sent again, so it saves nothing and may evict anything.
    command:
      [redis-server, --port, "6379", --save, "", --maxmemory, 512mb, --maxmemory-policy, allkeys-lru]
    healthcheck:
      test: [CMD, redis-cli, -p, "6379", ping]
      interval: 5s

  collector:
    <<: *hardened
    profiles: [observability]
    image: otel/opentelemetry-collector:0.135.0
    volumes: [./docker/observability/collector.yaml:/etc/otelcol/config.yaml:ro]

  jaeger:
    <<: *hardened
    profiles: [observability]
    image: jaegertracing/jaeger:2.10.0
    ports: ["127.0.0.1:16686:16686"]

  prometheus:
    <<: *hardened
    profiles: [observability]
    image: prom/prometheus:v3.5.0
    volumes:
      - ./docker/observability/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./k8s/monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    <<: *hardened
    profiles: [observability]
    image: grafana/grafana:12.1.1
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # as a viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/stanchion.json
    tmpfs: [/tmp]
    volumes:
      - ./docker/observability/grafana-datasources.yaml:/etc/grafana/provisioning/datasources/stanchion.yaml:ro
      - ./docker/observability/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/stanchion.yaml:ro
      - ./k8s/monitoring/dashboard.json:/dashboards/stanchion.json:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]

volumes:
  batches:
  models:
  prometheus:
  grafana:
