{{/* The program names its cluster-scoped objects the same way, so there is one release to a namespace. */}}
{{- define "kubegate.clusterName" -}}
{{- if eq .Release.Namespace "kubegate" }}kubegate{{ else }}kubegate-{{ .Release.Namespace }}{{ end -}}
{{- end }}

{{/* Under `helm upgrade --reuse-values`, a value that the last chart lacked has no default. */}}
{{- define "kubegate.installsCRDs" -}}
{{- if dig "install" true (.Values.crds | default dict) }}true{{ end -}}
{{- end }}

{{- define "kubegate.labels" -}}
{app.kubernetes.io/name: kubegate}
{{- end }}
