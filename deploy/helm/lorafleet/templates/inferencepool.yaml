{{- if .Values.inferencePool.enabled }}
{{- $picker := .Values.inferencePool.endpointPicker }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata: {{- include "lorafleet.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "lorafleet.serverLabels" . | nindent 6 }}
  targetPorts:
    - number: {{ .Values.ports.http }}
  endpointPickerRef:
    name: {{ quote $picker.name }}
    port: {number: {{ $picker.port }}}
    failureMode: {{ $picker.failureMode }}
{{- end }}
