{{- /* ../../kubegate/background-rbac.yaml gives the reason for each right. */ -}}
{{- if not .Values.observe }}
{{- $name := include "kubegate.clusterName" . }}
{{- $namespace := .Release.Namespace | quote }}
{{- $labels := include "kubegate.labels" . | fromYaml | merge (dict "app.kubernetes.io/component" "background") | toJson }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}:background-defaults
  labels: {{ $labels }}
rules:
  - apiGroups: [""]
    resources: [configmaps, limitranges, resourcequotas]
    verbs: [create, update, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [ingressclasses, ingresses, networkpolicies]
    verbs: [create, update, patch, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings, roles]
    verbs: [create, update, patch, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims, resourceclaimtemplates]
    verbs: [create, update, patch, delete]
  - apiGroups: [kyverno.io, policies.kyverno.io]
    resources: [policyexceptions]
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}:background-controller
  labels: {{ $labels }}
aggregationRule:
  clusterRoleSelectors:
    - matchLabels: {rbac.kyverno.io/aggregate-to-background-controller: "true"}
    - matchLabels:
        app.kubernetes.io/component: background-controller
        app.kubernetes.io/instance: kyverno
        app.kubernetes.io/part-of: kyverno
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}:cleanup-controller
  labels: {{ $labels }}
aggregationRule:
  clusterRoleSelectors:
    - matchLabels: {rbac.kyverno.io/aggregate-to-cleanup-controller: "true"}
    - matchLabels:
        app.kubernetes.io/component: cleanup-controller
        app.kubernetes.io/instance: kyverno
        app.kubernetes.io/part-of: kyverno
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}:admission-controller
  labels: {{ $labels }}
aggregationRule:
  clusterRoleSelectors:
    - matchLabels: {rbac.kyverno.io/aggregate-to-admission-controller: "true"}
    - matchLabels: {rbac.kyverno.io/aggregate-to-reports-controller: "true"}
{{- range list "background-defaults" "background-controller" "cleanup-controller" "admission-controller" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}:{{ . }}
  labels: {{ $labels }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "{{ $name }}:{{ . }}"}
subjects: [{kind: ServiceAccount, name: kubegate, namespace: {{ $namespace }} }]
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kubegate:background
  namespace: {{ $namespace }}
  labels: {{ $labels }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [kubegate-background]
    verbs: [get]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kubegate:background
  namespace: {{ $namespace }}
  labels: {{ $labels }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "kubegate:background"}
subjects: [{kind: ServiceAccount, name: kubegate, namespace: {{ $namespace }} }]
{{- end }}
