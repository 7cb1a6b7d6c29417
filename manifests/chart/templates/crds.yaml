{{- /*
A CRD that exists may be Kyverno's, so only missing ones are rendered. They are hooks and not part of
the release, so that no upgrade, rollback or uninstall touches them.

Without a cluster to ask, as under `helm template`, none is rendered. `serve --install-crds` then
creates them by the same rules.
*/ -}}
{{- $api := "apiextensions.k8s.io/v1" }}
{{- if and (include "kubegate.installsCRDs" .) .Release.IsInstall (lookup "v1" "Namespace" "" "kube-system") }}
{{- if not (and .Values.observe (lookup $api "CustomResourceDefinition" "" "clusterpolicies.kyverno.io")) }}
{{- range $path, $_ := .Files.Glob "definitions/*.yaml" }}
{{- $definition := $.Files.Get $path | fromYaml }}
{{- if not (lookup $api "CustomResourceDefinition" "" $definition.metadata.name) }}
{{- $_ := set $definition.metadata "annotations" (dict "helm.sh/hook" "pre-install" "helm.sh/resource-policy" "keep") }}
---
{{ toYaml $definition }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
