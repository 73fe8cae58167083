{{- $secrets := .Values.secrets }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "lorafleet.name" . }}-test
  labels: {{- include "lorafleet.labels" . | nindent 4 }}
    app.kubernetes.io/component: test
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "lorafleet.podBasics" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: ask
      {{- include "lorafleet.image" . | nindent 6 }}
      command:
        - python
        - -c
        - {{ .Files.Get "files/ask.py" | toJson }}
        - {{ ternary "http" "https" (empty $secrets.tls.name) }}://{{ include "lorafleet.name" . }}:{{ .Values.ports.http }}
      env:
        {{- $key := ternary $secrets.adminKey $secrets.apiKey (empty $secrets.apiKey.name) }}
        {{- with include "lorafleet.secretEnv" (dict "KEY" $key) }}{{ trim . | nindent 8 }}{{ end }}
        - {name: TENANTS, value: {{ default "" $secrets.tenants.name | quote }}}
      resources:
        requests: {cpu: 50m, memory: 64Mi}
        limits: {memory: 64Mi}
