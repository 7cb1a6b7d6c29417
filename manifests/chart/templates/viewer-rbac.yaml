{{- /* ../../kubegate/viewer-rbac.yaml says what each is for. */ -}}
{{- $name := include "kubegate.clusterName" . -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}:aggregate-to-view
  labels:
    app.kubernetes.io/name: kubegate
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - apiGroups: [wgpolicyk8s.io]
    resources: [policyreports]
    verbs: [get, list, watch]
  - apiGroups: [openreports.io]
    resources: [reports]
    verbs: [get, list, watch]
  - apiGroups: [kyverno.io]
    resources: [policies, cleanuppolicies, policyexceptions]
    verbs: [get, list, watch]
  - apiGroups: [policies.kyverno.io]
    resources:
      - namespacedvalidatingpolicies
      - namespacedmutatingpolicies
      - namespacedgeneratingpolicies
      - namespaceddeletingpolicies
      - namespacedimagevalidatingpolicies
      - policyexceptions
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}:view-cluster-policies
  labels: {{ include "kubegate.labels" . }}
rules:
  - apiGroups: [kyverno.io]
    resources: [clusterpolicies, clustercleanuppolicies, globalcontextentries]
    verbs: [get, list, watch]
  - apiGroups: [policies.kyverno.io]
    resources:
      - validatingpolicies
      - mutatingpolicies
      - generatingpolicies
      - deletingpolicies
      - imagevalidatingpolicies
    verbs: [get, list, watch]
