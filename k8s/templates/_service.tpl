{{/*
One of the four services. Takes `root`, `role`, `component`, `values`, `image`, and any `flags`,
`env`, `volumes` and `volumeMounts` that the role adds. With `groups`, a pool's component, it is one
part of that pool's groups.
*/}}
{{- define "stanchion.service" -}}
{{- $root := .root }}
{{- $values := .values }}
{{- $id := list $root .component }}
{{- $drainSeconds := int $root.Values.drainSeconds }}
{{- $preStopSeconds := eq .role "gateway" | ternary 10 0 }}
{{- $surges := dig "surge" true $values }}
{{- $env := dict "STANCHION_HOST" "0.0.0.0" "STANCHION_PROBE_PORT" 9000 "STANCHION_LOG_FORMAT" "json" "STANCHION_DRAIN_TIMEOUT" $drainSeconds }}
{{- range $server := ne .role "worker" | ternary (list "nats" "redis") (list "nats") }}
{{- $secret := (get $root.Values $server).urlSecret | default (printf "%s-%s" (include "stanchion.name" $root) $server) }}
{{- $_ := set $env (printf "STANCHION_%s_URL" (upper $server)) (dict "secretKeyRef" (dict "name" $secret "key" "url")) }}
{{- end }}
{{- range list .env $root.Values.env $values.env }}
{{- range $name, $value := . }}{{ $_ := set $env $name $value }}{{ end }}
{{- end }}
---
apiVersion: apps/v1
kind: {{ empty .groups | ternary "Deployment" "StatefulSet" }}
metadata:
  {{- include "stanchion.metadata" $id | nindent 2 }}
spec:
  {{- if not $values.autoscaling }}
  replicas: {{ dig "replicas" 1 $values }}
  {{- end }}
  {{- if .groups }}
  serviceName: {{ include "stanchion.name" $root }}-{{ .groups }}
  podManagementPolicy: Parallel # or each group would wait for the one before it to load
  {{- else }}
  {{- if eq .role "worker" }}
  progressDeadlineSeconds: 3600 # a model may take that long to download
  {{- end }}
  strategy:
    rollingUpdate:
      maxSurge: {{ ternary 1 0 $surges }}
      maxUnavailable: {{ ternary 0 1 $surges }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "stanchion.selector" $id | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "stanchion.serviceLabels" $root | nindent 8 }}
        app.kubernetes.io/component: {{ .component }}
        {{- with .groups }}
        stanchion/groups: {{ . }}
        {{- end }}
      annotations:
        {{- $keys := eq .role "gateway" | ternary $root.Values.apiKeys list }}
        checksum/secrets: {{ list $keys $root.Values.nats.password $root.Values.redis.password | toJson | sha256sum }}
        {{- with $values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "stanchion.pod" (list $root $values) | nindent 6 }}
      {{- if or (hasKey $env "STANCHION_TENSOR_PARALLEL_SIZE") (hasKey $env "STANCHION_PIPELINE_PARALLEL_SIZE") }}
      shareProcessNamespace: true # the pause container then reaps the ranks of a dead engine
      {{- end }}
      terminationGracePeriodSeconds: {{ add $preStopSeconds $drainSeconds 15 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "stanchion.selector" $id | nindent 14 }}
      containers:
        - name: {{ .role }}
          image: {{ quote .image }}
          imagePullPolicy: {{ $root.Values.image.pullPolicy }}
          args: {{ prepend (.flags | default list) .role | toJson }}
          env:
            {{- include "stanchion.env" $env | trim | nindent 12 }}
          ports:
            - {name: probes, containerPort: 9000}
            {{- if eq .role "gateway" }}
            - {name: http, containerPort: 8000}
            {{- end }}
          # /live depends on neither the model nor the step loop, so a worker that is loading or
          # busy is never restarted. /ready depends on no other service, so gateways stay in
          # service, and hold requests, while a worker restarts.
          startupProbe:
            httpGet: {path: /live, port: probes}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /live, port: probes}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: probes}
            periodSeconds: 5
            timeoutSeconds: 5
          {{- with $preStopSeconds }}
          lifecycle: # goes on listening until load balancers have stopped sending to it
            preStop: {sleep: {seconds: {{ . }}}}
          {{- end }}
          resources: {{ $values.resources | default dict | toJson }}
          {{- include "stanchion.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: cache, mountPath: /cache}
            {{- if eq .role "worker" }}
            - {name: shm, mountPath: /dev/shm}
            {{- end }}
            {{- range concat (.volumeMounts | default list) ($root.Values.volumeMounts | default list) ($values.volumeMounts | default list) }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- with $values.cacheClaim }}
        - {name: cache, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- else }}
        - {name: cache, emptyDir: {}}
        {{- end }}
        {{- if eq .role "worker" }}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
        {{- end }}
        {{- range concat (.volumes | default list) ($root.Values.volumes | default list) ($values.volumes | default list) }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "stanchion.metadata" $id | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "stanchion.selector" $id | nindent 6 }}
{{- end }}
