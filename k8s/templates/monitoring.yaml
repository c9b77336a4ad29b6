apiVersion: v1
kind: Service
metadata:
  {{- include "stanchion.metadata" (list . "metrics") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # a worker that is loading or draining has metrics too
  selector:
    {{- include "stanchion.serviceLabels" . | nindent 4 }}
  ports:
    - {name: probes, port: 9000}
{{- if .Values.monitoring.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "stanchion.metadata" (list . "metrics") | nindent 2 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "stanchion.selector" (list . "metrics") | nindent 6 }}
  endpoints:
    - {port: probes, interval: 15s}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "stanchion.metadata" (list . "alerts") | nindent 2 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "stanchion.metadata" (list . "dashboard") | nindent 2 }}
    grafana_dashboard: "1" # what Grafana's sidecar looks for
data:
  stanchion.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
