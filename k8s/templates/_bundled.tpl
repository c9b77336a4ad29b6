{{/* The given password, or else the one already in the cluster, or else a new one. */}}
{{- define "stanchion.password" -}}
{{- $root := first . }}
{{- $secret := lookup "v1" "Secret" $root.Release.Namespace (printf "%s-%s" (include "stanchion.name" $root) (last .)) }}
{{- (get $root.Values (last .)).password | default (dig "data" "password" "" $secret | b64dec) | default (randAlphaNum 32) }}
{{- end }}

{{/*
A bundled NATS or Redis. Takes `root`, `name`, `port`, `user`, `password`, the text of its `config`,
the `command` to which that file's path is added, and any `folder` at which to mount the claim of
its name. Its pod has nothing of the chart's version in it, so an upgrade leaves it running.
*/}}
{{- define "stanchion.bundled" -}}
{{- $id := list .root .name }}
{{- $values := get .root.Values .name }}
{{- $host := printf "%s-%s" (include "stanchion.name" .root) .name }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "stanchion.metadata" $id | nindent 2 }}
data:
  password: {{ b64enc .password }}
  url: {{ printf "%s://%s:%s@%s:%d" .name .user .password $host .port | b64enc }}
  server.conf: {{ join "\n" .config | printf "%s\n" | b64enc }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "stanchion.metadata" $id | nindent 2 }}
spec:
  selector:
    {{- include "stanchion.selector" $id | nindent 4 }}
  ports:
    - {name: {{ .name }}, port: {{ .port }}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "stanchion.metadata" $id | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate} # two at once would split the fleet
  selector:
    matchLabels:
      {{- include "stanchion.selector" $id | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "stanchion.selector" $id | nindent 8 }}
      annotations:
        checksum/config: {{ pick $values "password" "maxMemory" "storage" | toJson | sha256sum }}
        {{- with $values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "stanchion.pod" (list .root $values) | nindent 6 }}
      containers:
        - name: {{ .name }}
          image: {{ quote $values.image }}
          command: {{ append .command "/config/server.conf" | toJson }}
          ports:
            - {name: {{ .name }}, containerPort: {{ .port }}}
          readinessProbe:
            tcpSocket: {port: {{ .name }}}
            periodSeconds: 2
          livenessProbe:
            tcpSocket: {port: {{ .name }}}
            failureThreshold: 6
          resources: {{ $values.resources | default dict | toJson }}
          {{- include "stanchion.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            {{- with .folder }}
            - {name: data, mountPath: {{ . }}}
            {{- end }}
      volumes:
        {{- if .folder }}
        - name: data
          persistentVolumeClaim: {claimName: {{ $host }}}
        {{- end }}
        - name: config
          secret: {secretName: {{ $host }}}
{{- end }}
