global:
  scrape_interval: 10s
  evaluation_interval: 30s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: stanchion
    # Compose's DNS gives every replica of a service.
    dns_sd_configs:
      - names: [gateway, scheduler, grammar, worker, worker-cuda, worker-npu]
        type: A
        port: 9000
        refresh_interval: 10s
    relabel_configs:
      - {source_labels: [__meta_dns_name], target_label: service}
