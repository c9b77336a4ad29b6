{{- include "stanchion.service" (dict "root" . "role" "scheduler" "component" "scheduler" "values" .Values.scheduler "image" (include "stanchion.image" (list . "scheduler"))) }}
