# The rights of generate, mutate-existing and cleanup rules. An observer has none of them.
# Change the chart's copy too, and ROLE_SUFFIXES in src/controllers/registration/configuration.rs.
#
# What Kyverno's background controller may write by default.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubegate:background-defaults
  labels: {app.kubernetes.io/component: background}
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
  # Delete an exception whose TTL is over.
  - apiGroups: [kyverno.io, policies.kyverno.io]
    resources: [policyexceptions]
    verbs: [delete]
---
# Kubernetes fills these three from the ClusterRoles that you label, as it does for Kyverno.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubegate:background-controller
  labels: {app.kubernetes.io/component: background}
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
  name: kubegate:cleanup-controller
  labels: {app.kubernetes.io/component: background}
aggregationRule:
  clusterRoleSelectors:
    - matchLabels: {rbac.kyverno.io/aggregate-to-cleanup-controller: "true"}
    - matchLabels:
        app.kubernetes.io/component: cleanup-controller
        app.kubernetes.io/instance: kyverno
        app.kubernetes.io/part-of: kyverno
---
# For lookups and scans. The app.kubernetes.io labels are left out, because they would bring in
# Kyverno's own role, which may rewrite every webhook.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubegate:admission-controller
  labels: {app.kubernetes.io/component: background}
aggregationRule:
  clusterRoleSelectors:
    - matchLabels: {rbac.kyverno.io/aggregate-to-admission-controller: "true"}
    - matchLabels: {rbac.kyverno.io/aggregate-to-reports-controller: "true"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kubegate:background-defaults
  labels: {app.kubernetes.io/component: background}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "kubegate:background-defaults"}
subjects: [{kind: ServiceAccount, name: kubegate, namespace: kubegate}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kubegate:background-controller
  labels: {app.kubernetes.io/component: background}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "kubegate:background-controller"}
subjects: [{kind: ServiceAccount, name: kubegate, namespace: kubegate}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kubegate:cleanup-controller
  labels: {app.kubernetes.io/component: background}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "kubegate:cleanup-controller"}
subjects: [{kind: ServiceAccount, name: kubegate, namespace: kubegate}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kubegate:admission-controller
  labels: {app.kubernetes.io/component: background}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "kubegate:admission-controller"}
subjects: [{kind: ServiceAccount, name: kubegate, namespace: kubegate}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kubegate:background
  namespace: kubegate
  labels: {app.kubernetes.io/component: background}
rules:
  # Keep the key that signs what kubegate generates.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [kubegate-background]
    verbs: [get]
  # Forget the author of a policy that is gone.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kubegate:background
  namespace: kubegate
  labels: {app.kubernetes.io/component: background}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "kubegate:background"}
subjects: [{kind: ServiceAccount, name: kubegate, namespace: kubegate}]
