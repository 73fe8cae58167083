{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "lorafleet.metadata" . | nindent 2 }}
spec:
  podSelector: {{- include "lorafleet.serversAndWorkers" . | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson .Values.networkPolicy.from }}
      ports: [{port: http}, {port: grpc}]
    {{- /* On every port, since shards pick their own. This lets `helm test` in too. */}}
    - from:
        - podSelector:
            matchLabels: {{- include "lorafleet.releaseLabels" . | nindent 14 }}
{{- end }}
