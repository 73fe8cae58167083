{{- $v := .Values }}
{{- $labels := include "lorafleet.labels" . | fromYaml }}
{{- if $v.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "lorafleet.name" . }}
  labels: {{ merge (dict) $labels (default (dict) $v.serviceMonitor.labels) | toJson }}
spec:
  selector:
    matchLabels: {{- include "lorafleet.releaseLabels" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ $v.serviceMonitor.interval }}
      scheme: {{ ternary "http" "https" (empty $v.secrets.tls.name) }}
      {{- with $v.serviceMonitor.tlsConfig }}
      tlsConfig: {{ toJson . }}
      {{- end }}
      {{- /* A key lets it see adapters' names. The weaker one will do. */}}
      {{- $key := ternary $v.secrets.adminKey $v.secrets.apiKey (empty $v.secrets.apiKey.name) }}
      {{- if and $key.name (not $v.inferencePool.enabled) (ne (get $v.settings "metrics-names") "public") }}
      authorization: {credentials: {{ toJson $key }}}
      {{- end }}
      {{- /* Its labels change with every load, and each change would be a new series. */}}
      metricRelabelings:
        - {action: drop, sourceLabels: [__name__], regex: "vllm:lora_requests_info"}
{{- end }}
{{- if $v.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "lorafleet.name" . }}
  labels: {{ merge (dict) $labels (default (dict) $v.alerts.labels) | toJson }}
spec: {{- .Files.Get "files/alerts.yaml" | replace "job=\"lorafleet\"" (include "lorafleet.series" .) | nindent 2 }}
{{- end }}
{{- if $v.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "lorafleet.name" . }}-dashboard
  labels: {{ merge (dict) $labels (default (dict) $v.dashboard.labels) | toJson }}
data:
  lorafleet.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
