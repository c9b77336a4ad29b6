{{- include "stanchion.service" (dict "root" . "role" "grammar" "component" "grammar" "values" .Values.grammar "image" (include "stanchion.image" (list . "grammar"))) }}
