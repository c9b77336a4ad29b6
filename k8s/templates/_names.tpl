{{/* Short enough for "-worker-" and a pool's name to follow. */}}
{{- define "stanchion.name" -}}
{{- if contains "stanchion" .Release.Name -}}
{{ .Release.Name | trunc 39 | trimSuffix "-" }}
{{- else -}}
{{ .Release.Name | trunc 29 | trimSuffix "-" }}-stanchion
{{- end -}}
{{- end }}

{{- define "stanchion.releaseLabels" -}}
app.kubernetes.io/name: stanchion
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the root and a component, as do the next two. */}}
{{- define "stanchion.selector" -}}
{{ include "stanchion.releaseLabels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "stanchion.metadata" -}}
{{- $root := first . -}}
name: {{ include "stanchion.name" $root }}-{{ last . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "stanchion.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{- define "stanchion.image" -}}
{{- $root := first . -}}
{{ $root.Values.image.prefix }}-{{ last . }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion }}
{{- end }}

{{/* Selects the pods of the four services, and not NATS or Redis. */}}
{{- define "stanchion.serviceLabels" -}}
{{ include "stanchion.releaseLabels" . }}
stanchion/service: "true"
{{- end }}
