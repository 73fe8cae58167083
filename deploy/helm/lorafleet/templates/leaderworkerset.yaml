{{- if .Values.leaderWorkerSet.enabled }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: {{ include "lorafleet.groupName" . }}
  labels: {{- include "lorafleet.labels" . | nindent 4 }}
spec:
  {{- if not .Values.keda.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  {{- /* The leader is ready only once its workers are up. */}}
  startupPolicy: LeaderCreated
  networkConfig: {subdomainPolicy: Shared}
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ toJson .Values.rollingUpdate }}
  leaderWorkerTemplate:
    size: {{ .Values.leaderWorkerSet.size }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate: {{- include "lorafleet.pod" (list . "server") | nindent 6 }}
    workerTemplate: {{- include "lorafleet.pod" (list . "worker") | nindent 6 }}
{{- end }}
