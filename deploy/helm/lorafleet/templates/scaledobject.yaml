{{- if .Values.keda.enabled }}
{{- $keda := .Values.keda }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "lorafleet.metadata" . | nindent 2 }}
spec:
  scaleTargetRef:
    {{- if .Values.leaderWorkerSet.enabled }}
    apiVersion: leaderworkerset.x-k8s.io/v1
    kind: LeaderWorkerSet
    name: {{ include "lorafleet.groupName" . }}
    {{- else }}
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "lorafleet.name" . }}
    {{- end }}
  minReplicaCount: {{ $keda.minReplicas }}
  maxReplicaCount: {{ $keda.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: {{ $keda.scaleDownSeconds }}}
  triggers:
    {{- range $state := list "waiting" "running" }}
    - type: prometheus
      name: {{ $state }}
      metadata:
        serverAddress: {{ quote $keda.prometheusAddress }}
        query: sum(avg_over_time(lorafleet_requests_{{ $state }}{ {{- include "lorafleet.series" $ -}} }[1m]))
        threshold: {{ get $keda (printf "%sPerReplica" $state) | toJson | quote }}
    {{- end }}
{{- end }}
