{{/* Names and labels. A LeaderWorkerSet adds to its name several times, within 63 characters. */}}

{{- define "lorafleet.name" -}}
{{- $whole := ternary .Release.Name (printf "%s-lorafleet" .Release.Name) (contains "lorafleet" .Release.Name) -}}
{{- /* A Service's name must start with a letter, which that of a release such as 8b does not. */ -}}
{{- if regexMatch "^[0-9]" $whole }}{{ $whole = printf "lorafleet-%s" .Release.Name }}{{ end -}}
{{- $name := replace "." "-" $whole -}}
{{- if gt (len $name) 40 -}}
{{- printf "%s-%s" (trunc 31 $name | trimSuffix "-") (sha256sum $whole | trunc 8) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end -}}

{{/* Its controller makes a headless Service of the same name, so this must differ from the Service's. */}}
{{- define "lorafleet.groupName" -}}
{{ include "lorafleet.name" . }}-group
{{- end -}}

{{- define "lorafleet.releaseLabels" -}}
app.kubernetes.io/name: lorafleet
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* The pods that take requests: not workers, nor the test. */}}
{{- define "lorafleet.serverLabels" -}}
{{ include "lorafleet.releaseLabels" . }}
app.kubernetes.io/component: server
{{- end -}}

{{- define "lorafleet.serversAndWorkers" -}}
matchLabels: {{- include "lorafleet.releaseLabels" . | nindent 2 }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: [server, worker]}
{{- end -}}

{{- define "lorafleet.labels" -}}
{{ include "lorafleet.releaseLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end -}}

{{- define "lorafleet.metadata" -}}
name: {{ include "lorafleet.name" . }}
labels: {{- include "lorafleet.labels" . | nindent 2 }}
{{- end -}}

{{/* The labels that the ServiceMonitor gives this release's series. */}}
{{- define "lorafleet.series" -}}
job="{{ include "lorafleet.name" . }}", namespace="{{ .Release.Namespace }}"
{{- end -}}
