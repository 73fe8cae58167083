{{- if .Values.service.headless }}
{{- /* Its name resolves to every ready pod. It has no HTTP port, or the ServiceMonitor would scrape each pod twice. */}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "lorafleet.name" . }}-headless
  labels: {{- include "lorafleet.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "lorafleet.serverLabels" . | nindent 4 }}
  ports:
    - name: grpc
      port: {{ .Values.ports.grpc }}
      targetPort: grpc
      appProtocol: {{ ternary "kubernetes.io/h2c" "https" (empty .Values.secrets.tls.name) }}
{{- end }}
