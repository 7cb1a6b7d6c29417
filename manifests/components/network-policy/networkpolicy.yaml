apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kubegate
  namespace: kubegate
  labels: {app.kubernetes.io/name: kubegate}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: kubegate}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 10250, protocol: TCP}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
    # The proxy and the admin port stay open.
    - ports: [{port: 8443, protocol: TCP}, {port: 8080, protocol: TCP}]
