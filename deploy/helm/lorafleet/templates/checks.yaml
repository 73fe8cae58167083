{{- /* What the schema cannot say, or would say obscurely. This file makes no object. */ -}}
{{- $v := .Values -}}
{{- if not $v.model -}}
{{- fail "model is required, such as --set model=ORG/NAME" -}}
{{- end -}}
{{- if eq (int $v.ports.http) (int $v.ports.grpc) -}}
{{- fail "ports.http and ports.grpc must differ" -}}
{{- end -}}
{{- if and $v.leaderWorkerSet.enabled (not $v.secrets.shardSecret.name) -}}
{{- fail "leaderWorkerSet needs secrets.shardSecret.name, a Secret with a long random string" -}}
{{- end -}}
{{- if and $v.inferencePool.enabled (not $v.inferencePool.endpointPicker.name) -}}
{{- fail "inferencePool needs inferencePool.endpointPicker.name, the picker's Service" -}}
{{- end -}}
{{- if and $v.inferencePool.enabled (eq (get $v.settings "metrics-names") "keyed") -}}
{{- fail "inferencePool needs settings.metrics-names to be public, since the picker brings no key" -}}
{{- end -}}
{{- if and $v.httpRoute.enabled (not $v.httpRoute.parentRefs) -}}
{{- fail "httpRoute needs httpRoute.parentRefs, such as [{name: my-gateway}]" -}}
{{- end -}}
{{- if and $v.ingress.enabled (not $v.ingress.host) -}}
{{- fail "ingress needs ingress.host" -}}
{{- end -}}
{{- if and $v.keda.enabled (not $v.keda.prometheusAddress) -}}
{{- fail "keda needs keda.prometheusAddress" -}}
{{- end -}}
{{- if gt (int $v.keda.minReplicas) (int $v.keda.maxReplicas) -}}
{{- fail "keda.minReplicas is above keda.maxReplicas" -}}
{{- end -}}
