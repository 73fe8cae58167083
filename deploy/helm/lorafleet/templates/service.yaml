{{- $plain := empty .Values.secrets.tls.name }}
apiVersion: v1
kind: Service
metadata: {{- include "lorafleet.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "lorafleet.serverLabels" . | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.ports.http }}
      targetPort: http
      appProtocol: {{ ternary "http" "https" $plain }}
    - name: grpc
      port: {{ .Values.ports.grpc }}
      targetPort: grpc
      appProtocol: {{ ternary "kubernetes.io/h2c" "https" $plain }}
