{{- if not .Values.leaderWorkerSet.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "lorafleet.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.keda.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ toJson .Values.rollingUpdate }}
  selector:
    matchLabels: {{- include "lorafleet.serverLabels" . | nindent 6 }}
  template: {{- include "lorafleet.pod" (list . "server") | nindent 4 }}
{{- end }}
