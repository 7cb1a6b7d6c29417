# Kubernetes adds this to view, edit and admin, so that a team can read its own reports and policies.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubegate:aggregate-to-view
  labels:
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
# Bound to nobody, since a cluster's policies can name its users, registries and internal services.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubegate:view-cluster-policies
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
