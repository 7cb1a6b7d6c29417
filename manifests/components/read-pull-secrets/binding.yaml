apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kubegate:pull-secrets
  labels: {app.kubernetes.io/name: kubegate}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "kubegate:pull-secrets"}
subjects: [{kind: ServiceAccount, name: kubegate, namespace: kubegate}]
