global:
  scrape_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: lorafleet
    static_configs:
      - targets: ["lorafleet:8000"]
    metric_relabel_configs:  # its labels change with every load, and each change would be a new series
      - {action: drop, source_labels: [__name__], regex: "vllm:lora_requests_info"}
