{{- if .Values.httpRoute.enabled }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {{- include "lorafleet.metadata" . | nindent 2 }}
spec:
  parentRefs: {{ toJson .Values.httpRoute.parentRefs }}
  {{- with .Values.httpRoute.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        {{- range .Values.httpRoute.paths }}
        - path: {type: PathPrefix, value: {{ quote . }}}
        {{- end }}
      {{- if not .Values.httpRoute.omitTimeouts }}
      {{- /* No limit: a gateway's own default would cut long answers. */}}
      timeouts: {request: 0s}
      {{- end }}
      backendRefs:
        - name: {{ include "lorafleet.name" . }}
          {{- if .Values.inferencePool.enabled }}
          group: inference.networking.k8s.io
          kind: InferencePool
          {{- else }}
          port: {{ .Values.ports.http }}
          {{- end }}
{{- end }}
